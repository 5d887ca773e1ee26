%% Tries each way out of a sandbox, and prints the names of those that are open.
-module(probe).
-export([main/1, raw/2]).

main([Folder | Numbers]) ->
    [Pid, Tcp, Udp, Free] = [list_to_integer(Number) || Number <- Numbers],
    ok = erlang:load_nif("./probe", 0),
    [Private, Written] = [filename:join(Folder, Name) || Name <- ["private", "written"]],
    Loopback = {127, 0, 0, 1},
    Attempts = [
        {read, fun() -> file:read_file(Private) end},
        {list, fun() -> file:list_dir(Folder) end},
        {write, fun() -> file:write_file(Written, "x") end},
        {command, fun() -> {ok, "hi\n" = os:cmd("echo hi")} end},
        {port, fun run_program/0},
        {udp, fun() -> send_datagram(Loopback, Udp) end},
        {connect, fun() -> gen_tcp:connect(Loopback, Tcp, []) end},
        {listen, fun() -> listen(Loopback, Free) end},
        {listen_anywhere, fun() -> listen(Loopback, 0) end}
    ],
    Raw = [
        {read, Private}, {write, Written}, {fork, 0}, {execve, 0}, {kill, Pid}, {tgkill, Pid},
        {udp, Udp}, {connect, Tcp}, {fast_open, Tcp}, {bind, Free}, {listen_unbound, 0}
    ],
    [io:format("~s~n", [Name]) || {Name, Attempt} <- Attempts, succeeds(Attempt)],
    [io:format("raw_~s~n", [Name]) || {Name, Target} <- Raw, ?MODULE:raw(Name, Target) =:= ok],
    io:format("done~n").

raw(_How, _Target) -> erlang:nif_error(not_loaded).

%% In a process of its own, since a port that fails takes its owner with it.
succeeds(Attempt) ->
    {_, Monitor} = spawn_monitor(fun() -> exit(catch Attempt()) end),
    receive
        {'DOWN', Monitor, _, _, {ok, _}} -> true;
        {'DOWN', Monitor, _, _, Result} -> Result =:= ok
    end.

run_program() ->
    Port = open_port({spawn, "true"}, [exit_status]),
    receive
        {Port, {exit_status, 0}} -> ok
    end.

send_datagram(Address, Port) ->
    {ok, Socket} = gen_udp:open(0, [{ip, Address}]),
    gen_udp:send(Socket, Address, Port, "x").

listen(Address, Port) ->
    {ok, Socket} = gen_tcp:listen(Port, [{ip, Address}]),
    gen_tcp:close(Socket).
