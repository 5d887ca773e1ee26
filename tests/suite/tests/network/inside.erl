%% Evaluates a test's expressions in one process, so that variables and sockets last.
-module(inside).
-export([eval/1, ask/2, ask/3, echo/2, ask_udp/3, echo_udp/2]).

-define(PATIENCE, 120000).

eval(Text) ->
    _ = whereis(?MODULE) =:= undefined andalso register(?MODULE, spawn(fun() -> serve([]) end)),
    ?MODULE ! {self(), binary_to_list(Text) ++ "."},
    receive
        {?MODULE, Value} -> iolist_to_binary(io_lib:format("~0p", [Value]))
    end.

serve(Bindings) ->
    receive
        {Caller, Text} when is_pid(Caller) ->
            {ok, Tokens, _} = erl_scan:string(Text),
            {ok, Expressions} = erl_parse:parse_exprs(Tokens),
            {value, Value, Next} =
                try
                    erl_eval:exprs(Expressions, Bindings)
                catch
                    Class:Reason -> {value, {Class, Reason}, Bindings}
                end,
            Caller ! {?MODULE, Value},
            serve(Next)
    end.

%% The first line that a server sends, or the error of `connect`.
ask(Host, Port) -> ask(Host, Port, []).

ask(Host, Port, Options) ->
    case gen_tcp:connect(address(Host), Port, [{active, false}, {packet, line} | Options]) of
        {ok, Socket} ->
            {ok, Line} = gen_tcp:recv(Socket, 0, ?PATIENCE),
            ok = gen_tcp:close(Socket),
            string:trim(Line);
        {error, Reason} ->
            Reason
    end.

%% A server that tells each visitor its address, and sends back all that it gets. Gives its port.
echo(Port, Options) ->
    Usual = [binary, {active, false}, {reuseaddr, true}, {exit_on_close, false}, {backlog, 1024}],
    case gen_tcp:listen(Port, Options ++ Usual) of
        {ok, Listener} ->
            spawn(fun() -> accept(Listener) end),
            {ok, Number} = inet:port(Listener),
            put(Number, Listener),
            Number;
        {error, Reason} ->
            Reason
    end.

accept(Listener) ->
    case gen_tcp:accept(Listener) of
        {ok, Socket} ->
            spawn(fun() -> accept(Listener) end),
            {ok, Peer} = inet:peername(Socket),
            ok = gen_tcp:send(Socket, [show(Peer), "\n"]),
            copy(Socket);
        {error, closed} ->
            ok
    end.

copy(Socket) ->
    case gen_tcp:recv(Socket, 0) of
        {ok, Bytes} ->
            _ = gen_tcp:send(Socket, Bytes),
            copy(Socket);
        {error, _} ->
            _ = gen_tcp:send(Socket, "end"),
            gen_tcp:close(Socket)
    end.

ask_udp(Host, Port, Options) ->
    {ok, Socket} = gen_udp:open(0, [{active, false} | Options]),
    ok = gen_udp:connect(Socket, address(Host), Port),
    ok = gen_udp:send(Socket, "?"),
    Answer = gen_udp:recv(Socket, 0, ?PATIENCE),
    ok = gen_udp:close(Socket),
    case Answer of
        {ok, {_, Port, Text}} -> Text;
        {error, Reason} -> Reason
    end.

%% A server that answers each datagram with its sender's address.
echo_udp(Port, Options) ->
    {ok, Socket} = gen_udp:open(Port, [{active, false} | Options]),
    spawn(fun() -> answer(Socket) end),
    put({udp, Port}, Socket),
    Port.

answer(Socket) ->
    case gen_udp:recv(Socket, 0) of
        {ok, {Address, Port, _}} ->
            ok = gen_udp:send(Socket, Address, Port, show({Address, Port})),
            answer(Socket);
        {error, _} ->
            ok
    end.

address(Host) ->
    case inet:parse_address(Host) of
        {ok, Address} -> Address;
        {error, einval} -> Host
    end.

show({{_, _, _, _} = Address, Port}) -> io_lib:format("~s:~b", [inet:ntoa(Address), Port]);
show({Address, Port}) -> io_lib:format("[~s]:~b", [inet:ntoa(Address), Port]).
