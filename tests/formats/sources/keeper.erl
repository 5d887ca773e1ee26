%% Leaves something in each place that a beam enclave seals, and reads it all back.
-module(keeper).

-export([fill/0, contents/0, statement/0]).

-spec fill() -> ok.
fill() ->
    ok = file:make_dir("folder"),
    ok = file:write_file("draft", <<"one two three">>),
    ok = file:rename("draft", "folder/notes"),
    ok = file:write_file("gone", <<"gone">>),
    ok = file:delete("gone"),
    {ok, File} = file:open("folder/notes", [read, write, raw]),
    ok = file:pwrite(File, 4, <<"TWO">>),
    {ok, 7} = file:position(File, 7),
    ok = file:truncate(File),
    ok = file:sync(File),
    ok = donjon_enclave:store(kept, {apples, 12}),
    ok = donjon_enclave:store(dropped, 1),
    _ = donjon_enclave:delete(dropped),
    io:format("a line for the log~n").

-spec contents() -> map().
contents() ->
    Files = [Name || Name <- filelib:wildcard("**"), filelib:is_regular(Name)],
    #{
        files => maps:from_list([{list_to_binary(Name), read(Name)} || Name <- Files]),
        stored => [donjon_enclave:fetch(Key) || Key <- [kept, dropped]],
        variable => list_to_binary(os:getenv("COLOUR"))
    }.

-spec statement() -> binary().
statement() ->
    {ok, Text} = donjon_enclave:evidence(<<"hello">>),
    Text.

-spec read(file:filename()) -> binary().
read(Name) ->
    {ok, Bytes} = file:read_file(Name),
    Bytes.
