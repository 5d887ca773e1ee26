%% One connection to another member. A process in each direction moves whole batches of
%% distribution packets, which the core seals and opens.
-module(donjon_link).

-export([open/3, controller/1, own/1, send/2, recv/1, carry/2, tick/1, counts/1]).

-export_type([link/0]).

%% A batch is sealed on an ordinary scheduler, so it stays well under a millisecond's work.
-define(BATCH, 131072).
-define(READS_AHEAD, 32).
%% How long the process that made the connection has to take it over.
-define(PATIENCE, 7000).

-record(link, {id :: non_neg_integer(), port :: port(), sender :: pid(), receiver :: pid()}).

-opaque link() :: #link{}.

-spec open(non_neg_integer(), integer(), inet | inet6 | local) -> {ok, link()} | error.
open(Id, Descriptor, Family) ->
    Options = [Family, binary, {active, false}, {buffer, ?BATCH}],
    Marks = [{high_watermark, 2 * ?BATCH}, {low_watermark, ?BATCH}],
    case gen_tcp:fdopen(Descriptor, Options ++ Marks) of
        {ok, Port} when is_port(Port) ->
            Receiver = start(fun() -> await_owner(Id, Port) end),
            Sender = start(fun() -> await_handshake(Id, Port, Receiver) end),
            _ = gen_tcp:controlling_process(Port, Receiver),
            {ok, #link{id = Id, port = Port, sender = Sender, receiver = Receiver}};
        _ ->
            error
    end.

-dialyzer({no_return, [open/3, start/1]}).

-spec start(fun(() -> no_return())) -> pid().
start(Work) ->
    Quietly = fun() ->
        try
            Work()
        catch
            %% The emulator has dropped the connection first. A crash report would log the packet.
            error:Reason when Reason =:= notsup; Reason =:= badarg; Reason =:= noproc ->
                exit(connection_closed)
        end
    end,
    Pid = spawn_opt(Quietly, [{priority, max}, {fullsweep_after, 0}]),
    true = is_pid(Pid),
    Pid.

-spec controller(link()) -> {ok, pid()}.
controller(#link{sender = Sender}) -> {ok, Sender}.

%% Links the connection to the calling process, so that each ends when the other does.
-spec own(link()) -> ok.
own(#link{receiver = Receiver}) ->
    true = link(Receiver),
    Receiver ! owned,
    ok.

-spec send(link(), iodata()) -> ok.
send(#link{id = Id, port = Port}, Packet) ->
    write(Id, Port, [<<(iolist_size(Packet)):32>>, Packet]).

-spec recv(link()) -> {ok, [byte()]}.
recv(#link{receiver = Receiver}) ->
    Receiver ! {recv, self()},
    receive
        {Receiver, Packet} -> {ok, binary_to_list(Packet)}
    end.

%% Starts to carry distribution traffic, once the handshake is over.
-spec carry(link(), erlang:dist_handle()) -> ok.
carry(#link{sender = Sender}, Handle) ->
    Sender ! {carry, Handle},
    ok.

-spec tick(link()) -> ok.
tick(#link{sender = Sender}) ->
    Sender ! tick,
    ok.

-spec counts(link()) -> {ok, integer(), integer(), integer()} | {error, closed}.
counts(#link{port = Port}) ->
    case inet:getstat(Port, [recv_cnt, send_cnt, send_pend]) of
        {ok, [{recv_cnt, In}, {send_cnt, Out}, {send_pend, Waiting}]} -> {ok, In, Out, Waiting};
        _ -> {error, closed}
    end.

%% The sender.

-spec await_handshake(non_neg_integer(), port(), pid()) -> no_return().
await_handshake(Id, Port, Receiver) ->
    true = link(Receiver),
    receive
        {carry, Handle} ->
            ok = erlang:dist_ctrl_input_handler(Handle, Receiver),
            _ = erlang:dist_ctrl_set_opt(Handle, get_size, true),
            Receiver ! {carry, Handle},
            transmit(Id, Port, Handle, [], 0)
    end.

-spec transmit(non_neg_integer(), port(), erlang:dist_handle(), iolist(), integer()) -> no_return().
transmit(Id, Port, Handle, Batch, Size) when Size >= ?BATCH ->
    ok = write(Id, Port, lists:reverse(Batch)),
    transmit(Id, Port, Handle, [], 0);
transmit(Id, Port, Handle, Batch, Size) ->
    case erlang:dist_ctrl_get_data(Handle) of
        {Length, Data} ->
            transmit(Id, Port, Handle, [Data, <<Length:32>> | Batch], Size + Length + 4);
        none when Batch =/= [] ->
            transmit(Id, Port, Handle, Batch, ?BATCH);
        none ->
            ok = erlang:dist_ctrl_get_data_notification(Handle),
            receive
                tick -> transmit(Id, Port, Handle, [<<0:32>>], 4);
                _ -> transmit(Id, Port, Handle, [], 0)
            end
    end.

-spec write(non_neg_integer(), port(), iolist()) -> ok.
write(Id, Port, Plain) ->
    case gen_tcp:send(Port, or_closed(donjon_enclave:seal(Id, Plain))) of
        ok -> ok;
        {error, _} -> exit(connection_closed)
    end.

%% The receiver.

-spec await_owner(non_neg_integer(), port()) -> no_return().
await_owner(Id, Port) ->
    receive
        owned -> serve_handshake(Id, Port, <<>>)
    after ?PATIENCE -> exit(connection_closed)
    end.

-spec serve_handshake(non_neg_integer(), port(), binary()) -> no_return().
serve_handshake(Id, Port, Plain) ->
    receive
        {recv, From} ->
            {Packet, Rest} = await_packet(Id, Port, Plain),
            From ! {self(), Packet},
            serve_handshake(Id, Port, Rest);
        {carry, Handle} ->
            self() ! {tcp_passive, Port},
            deliver(Id, Port, Handle, Plain)
    end.

-spec await_packet(non_neg_integer(), port(), binary()) -> {binary(), binary()}.
await_packet(Id, Port, Plain) ->
    case erlang:decode_packet(4, Plain, []) of
        {ok, Packet, Rest} when is_binary(Packet) ->
            {Packet, Rest};
        _ ->
            case gen_tcp:recv(Port, 0) of
                {ok, Sealed} ->
                    await_packet(Id, Port, or_closed(donjon_enclave:open(Id, Plain, Sealed)));
                {error, _} ->
                    exit(connection_closed)
            end
    end.

-spec deliver(non_neg_integer(), port(), erlang:dist_handle(), binary()) -> no_return().
deliver(Id, Port, Handle, Plain) ->
    case erlang:decode_packet(4, Plain, []) of
        {ok, Packet, Rest} when is_binary(Packet) ->
            ok = erlang:dist_ctrl_put_data(Handle, Packet),
            deliver(Id, Port, Handle, Rest);
        _ ->
            deliver(Id, Port, Handle, or_closed(donjon_enclave:open(Id, Plain, await_bytes(Port))))
    end.

-spec await_bytes(port()) -> binary().
await_bytes(Port) ->
    receive
        {tcp, Port, Sealed} ->
            Sealed;
        {tcp_passive, Port} ->
            inet:setopts(Port, [{active, ?READS_AHEAD}]) =:= ok orelse exit(connection_closed),
            await_bytes(Port);
        {tcp_closed, Port} ->
            exit(connection_closed);
        _ ->
            await_bytes(Port)
    end.

-spec or_closed(binary() | closed) -> binary().
or_closed(closed) -> exit(connection_closed);
or_closed(Bytes) -> Bytes.
