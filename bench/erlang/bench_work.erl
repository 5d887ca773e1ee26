%% @doc The workloads. Each gives the nanoseconds that it took.
-module(bench_work).

-export([jit/0, echo/1, cpu/1, messages/1, ets/1, tcp/2, timed/1, repeat/2]).

jit() ->
    case erlang:system_info(emu_flavor) of
        jit -> 1;
        _ -> 0
    end.

echo(Value) ->
    Value.

cpu(Count) ->
    timed(fun() -> repeat(Count, fun(_) -> 6765 = fibonacci(20) end) end).

fibonacci(N) when N < 2 -> N;
fibonacci(N) -> fibonacci(N - 1) + fibonacci(N - 2).

messages(Count) ->
    timed(fun() ->
        Partner = spawn_link(fun() -> repeat(Count, fun answer/1) end),
        repeat(Count, fun(N) ->
            Partner ! {self(), N},
            receive N -> ok end
        end)
    end).

answer(_) ->
    receive {From, N} -> From ! N end.

ets(Count) ->
    timed(fun() ->
        Table = ets:new(table, [public]),
        repeat(Count, fun(N) ->
            Key = N rem 50_000,
            ets:insert(Table, {Key, N}),
            [{Key, N}] = ets:lookup(Table, Key)
        end)
    end).

tcp(Count, Port) ->
    Options = [binary, {active, false}, {nodelay, true}],
    {ok, Listener} = gen_tcp:listen(Port, [{ip, loopback}, {reuseaddr, true} | Options]),
    {ok, Client} = gen_tcp:connect({127, 0, 0, 1}, Port, Options),
    {ok, Server} = gen_tcp:accept(Listener),
    Message = <<0:64/unit:8>>,
    Send = fun(Socket) -> ok = gen_tcp:send(Socket, Message) end,
    Receive = fun(Socket) -> {ok, Message} = gen_tcp:recv(Socket, byte_size(Message)) end,
    Time = timed(fun() ->
        spawn_link(fun() -> repeat(Count, fun(_) -> Receive(Server), Send(Server) end) end),
        repeat(Count, fun(_) -> Send(Client), Receive(Client) end)
    end),
    lists:foreach(fun gen_tcp:close/1, [Client, Server, Listener]),
    Time.

%% @doc In a new process, so that both sides begin with the same heap.
timed(Work) ->
    {_, Monitor} = spawn_monitor(fun() ->
        Start = erlang:monotonic_time(nanosecond),
        Work(),
        exit({shutdown, erlang:monotonic_time(nanosecond) - Start})
    end),
    receive
        {'DOWN', Monitor, process, _, Reason} ->
            {shutdown, Time} = Reason,
            Time
    end.

repeat(0, _) ->
    ok;
repeat(Count, Step) ->
    Step(Count),
    repeat(Count - 1, Step).
