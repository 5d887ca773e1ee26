%% @doc Calls enclaves from a BEAM outside. Each function gives the nanoseconds that it took.
-module(bench_caller).

-export([write_key/0, nif/1, by_node/1, cnode/1, sign_inside/1, sign_here/1]).

-define(MESSAGE, <<"The quick brown fox jumps over the lazy dog">>).

write_key() ->
    Key = public_key:generate_key({rsa, 4096, 65537}),
    Pem = public_key:pem_encode([public_key:pem_entry_encode('RSAPrivateKey', Key)]),
    ok = file:write_file("rsa.pem", Pem),
    {'RSAPrivateKey', _, N, E, D, P, Q, DP, DQ, Inverse, _} = Key,
    put(numbers, [binary:encode_unsigned(It) || It <- [E, N, D, P, Q, DP, DQ, Inverse]]),
    0.

nif(Calls) ->
    Enclave = connection(tally),
    timed(Calls, fun() -> {ok, null} = donjon:call(Enclave, nothing, []) end).

by_node(Calls) -> timed(Calls, fun() -> increment(enclave@localhost) end).

cnode(Calls) -> timed(Calls, fun() -> increment(plain@localhost) end).

increment(Node) ->
    {any, Node} ! {call, self(), {increment}},
    receive
        {cnode, Count} -> true = is_integer(Count)
    after 30000 -> error({no_answer, Node})
    end.

sign_inside(Count) ->
    {ok, Key} = donjon_key:open(connection(keys), rsa),
    Signature = sign(),
    timed(Count, fun() -> {ok, Signature} = donjon_key:sign(?MESSAGE, sha256, Key) end).

sign_here(Count) -> timed(Count, fun sign/0).

sign() -> crypto:sign(rsa, sha256, ?MESSAGE, get(numbers)).

connection(Name) ->
    _ = get(Name) =:= undefined andalso put(Name, donjon:connect(Name)),
    {ok, Enclave} = get(Name),
    Enclave.

timed(Count, Work) ->
    Start = erlang:monotonic_time(nanosecond),
    repeat(Count, Work),
    erlang:monotonic_time(nanosecond) - Start.

repeat(0, _) ->
    ok;
repeat(Count, Work) ->
    Work(),
    repeat(Count - 1, Work).
