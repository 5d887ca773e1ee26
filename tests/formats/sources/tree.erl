%% Leaves each kind of thing that the data folder has, and reads it all back.
-module(tree).

-export([fill/0, contents/0]).

-include_lib("kernel/include/file.hrl").

-define(HOLE, (1 bsl 33)).

-spec fill() -> ok.
fill() ->
    ok = file:write_file("notes", <<"notes">>),
    ok = file:make_link("notes", "link"),
    ok = file:make_symlink("notes", "symlink"),
    Info = #file_info{mode = 8#750, mtime = 1000000000, atime = 1000000000},
    ok = file:write_file("script", <<>>),
    ok = file:write_file_info("script", Info, [{time, posix}]),
    ok = file:write_file("blocks", blocks()),
    %% More names than one node of the index holds.
    ok = file:make_dir("many"),
    _ = [ok = file:write_file("many/" ++ integer_to_list(N), <<>>) || N <- lists:seq(1, 400)],
    {ok, Sparse} = file:open("sparse", [write, raw]),
    ok = file:pwrite(Sparse, ?HOLE, <<"end">>),
    ok = file:sync(Sparse).

-spec contents() -> map().
contents() ->
    {ok, #file_info{mode = Mode, mtime = Time}} = file:read_file_info("script", [{time, posix}]),
    {ok, Target} = file:read_link("symlink"),
    {ok, Linked} = file:read_file("link"),
    {ok, Names} = file:list_dir("many"),
    {ok, Sparse} = file:open("sparse", [read, raw, binary]),
    #{
        link => Linked,
        symlink => list_to_binary(Target),
        script => [Mode band 8#777, Time],
        names => lists:sum([list_to_integer(Name) || Name <- Names]),
        blocks => file:read_file("blocks") =:= {ok, blocks()},
        sparse => file:pread(Sparse, ?HOLE - 2, 9) =:= {ok, <<0, 0, "end">>}
    }.

-spec blocks() -> binary().
blocks() ->
    <<<<N:32>> || N <- lists:seq(1, 20000)>>.
