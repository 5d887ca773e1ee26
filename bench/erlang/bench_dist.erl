%% @doc OTP's TLS distribution on loopback. A node is named after its port, so no epmd is needed.
-module(bench_dist).

-export([write_options/0, calls/2, meet/1, peers/0, stream/2, round_trips/1]).
-export([start_link/0, register_node/3, listen_port_please/2, port_please/2, address_please/3]).

%% @doc The handshake is not timed, so a throwaway certificate that nobody checks will do.
write_options() ->
    Choices = [{key, {namedCurve, secp256r1}}, {digest, sha256}],
    #{cert := Certificate, key := Key} = public_key:pkix_test_root_cert("bench", Choices),
    Encoded = {'ECPrivateKey', public_key:der_encode('ECPrivateKey', Key)},
    Options = [
        {server, [{cert, Certificate}, {key, Encoded}]},
        {client, [{verify, verify_none}]}
    ],
    ok = file:write_file("tls.options", io_lib:format("~w.~n", [Options])).

meet(Port) ->
    Node = list_to_atom("n" ++ integer_to_list(Port) ++ "@127.0.0.1"),
    pong = net_adm:ping(Node),
    {ok, {net_address, _, _, tls, _}} = net_kernel:node_info(Node, address),
    peers().

peers() -> length(nodes()).

%% @doc Messages to the one other node, until it has had them all. Here and below, gives nanoseconds.
stream(Count, Size) ->
    {[Node], Message} = {nodes(), rand:bytes(Size)},
    Take = fun(_) -> receive <<_:Size/binary>> -> ok end end,
    bench_work:timed(fun() ->
        {Sink, Monitor} = spawn_monitor(Node, bench_work, repeat, [Count, Take]),
        bench_work:repeat(Count, fun(_) -> Sink ! Message end),
        normal = receive {'DOWN', Monitor, _, _, Reason} -> Reason end
    end).

round_trips(Count) ->
    [Node] = nodes(),
    bench_work:timed(fun() ->
        Self = self(),
        Answer = fun(_) -> receive N -> Self ! N end end,
        Echo = spawn_link(Node, bench_work, repeat, [Count, Answer]),
        bench_work:repeat(Count, fun(N) -> Echo ! N, receive N -> ok end end)
    end).

calls(Count, Port) ->
    1 = meet(Port),
    [Node] = nodes(),
    bench_work:timed(fun() ->
        bench_work:repeat(Count, fun(N) -> N = erpc:call(Node, bench_work, echo, [N]) end)
    end).

%% What follows stands in for erl_epmd.

start_link() -> ignore.

register_node(_Name, _Port, _Family) -> {ok, 1}.

listen_port_please(Name, _Host) -> {ok, port(Name)}.

port_please(Name, _Address) -> {port, port(Name), 6}.

address_please(_Name, _Host, _Family) -> {ok, {127, 0, 0, 1}}.

port(Name) when is_atom(Name) -> port(atom_to_list(Name));
port("n" ++ Digits) -> list_to_integer(Digits).
