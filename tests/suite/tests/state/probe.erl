%% @doc What the tests of state call. Whatever writes has synced before it returns, but
%% for `jot' and `shell'.
-module(probe).

-export([write/2, fill/2, read/1, size_of/1, change/1, tree/0, record/1, recorded/0]).
-export([jot/1, shell/1]).
-export([env/1, otp/0, can_listen/1, print/1, crash/1]).
-export([echo/1, raise/0, leave/0, a_fun/0, a_pid/0, is_known/1, hang/0, hanging/0, bulk/0]).

-define(SECRET, <<"hunter2">>).

write(Path, Text) ->
    case file:write_file(Path, Text, [sync]) of
        ok -> true;
        {error, Reason} -> Reason
    end.

fill(Path, Size) -> write(Path, binary:copy(<<"x">>, Size)).

read(Path) ->
    case file:read_file(Path) of
        {ok, Text} -> Text;
        {error, enoent} -> null
    end.

size_of(Path) -> filelib:file_size(Path).

%% @doc One sync at the end must cover all of the steps.
change(Steps) ->
    lists:foreach(fun(Step) -> {Step, ok} = {Step, step(Step)} end, Steps),
    write("synced", <<"yes">>).

step([<<"append">>, Path, Text]) -> file:write_file(Path, Text, [append]);
step([<<"replace">>, Path, Text]) -> file:write_file(Path, Text);
step([<<"pwrite">>, Path, At, Text]) -> with(Path, fun(File) -> file:pwrite(File, At, Text) end);
step([<<"rename">>, From, To]) -> file:rename(From, To);
step([<<"delete">>, Path]) -> file:del_dir_r(Path);
step([<<"folder">>, Path]) -> file:make_dir(Path);
step([<<"truncate">>, Path, At]) ->
    with(Path, fun(File) ->
        {ok, At} = file:position(File, At),
        file:truncate(File)
    end).

with(Path, Act) ->
    {ok, File} = file:open(Path, [read, write, raw]),
    ok = Act(File),
    file:close(File).

%% @doc All that is under `tree'. A folder is null.
tree() ->
    Paths = [list_to_binary(Path) || Path <- filelib:wildcard("tree/**")],
    maps:from_list([{Path, contents(Path)} || Path <- Paths]).

contents(Path) ->
    case filelib:is_dir(Path) of
        true -> null;
        false -> read(Path)
    end.

%% @doc Appends to one file, and replaces another by a rename.
record(Number) ->
    ok = file:write_file("latest.new", binary:copy(<<Number:32>>, 300)),
    ok = file:rename("latest.new", "latest"),
    ok = file:write_file("numbers", <<Number:32>>, [append, sync]),
    true.

%% @doc The last number in each file. Fails if either is torn or has a gap.
recorded() ->
    Numbers = [Number || <<Number:32>> <= read("numbers")],
    Numbers = lists:seq(1, length(Numbers)),
    <<Latest:32, _/binary>> = Whole = read("latest"),
    Whole = binary:copy(<<Latest:32>>, 300),
    [length(Numbers), Latest].

%% @doc Like `record', without the sync.
jot(Number) ->
    ok = file:write_file("latest.new", binary:copy(<<Number:32>>, 300)),
    ok = file:rename("latest.new", "latest"),
    file:write_file("numbers", <<Number:32>>, [append]) =:= ok.

shell(Command) -> unicode:characters_to_binary(os:cmd(binary_to_list(Command))).

env(Name) -> unicode:characters_to_binary(os:getenv(binary_to_list(Name), "")).

otp() -> list_to_integer(erlang:system_info(otp_release)).

%% @doc The socket outlives the call.
can_listen(Port) ->
    case gen_tcp:listen(Port, [{reuseaddr, true}]) of
        {ok, Socket} -> gen_tcp:controlling_process(Socket, whereis(init)) =:= ok;
        {error, _} -> false
    end.

print(Text) -> io:put_chars([Text, $\n]) =:= ok.

crash(Slogan) -> erlang:halt(binary_to_list(Slogan)).

echo(Term) -> Term.

raise() -> error({bad_password, ?SECRET}).

leave() ->
    spawn_link(fun() -> exit({bad_password, ?SECRET}) end),
    hang().

a_fun() -> [fun erlang:halt/0].

a_pid() -> #{nested => {self()}}.

is_known(Name) -> is_atom(catch binary_to_existing_atom(Name)).

hang() ->
    receive
        never -> true
    end.

hanging() ->
    Here = {current_function, {?MODULE, hang, 0}},
    length([Pid || Pid <- processes(), process_info(Pid, current_function) =:= Here]).

bulk() -> binary:copy(<<"x">>, 1 bsl 20).
