%% Shakes hands with whoever connects, until it is killed.

-spec main([string()]) -> no_return().
main([]) ->
    ok = ssl:start(),
    {ok, Listener} = from_the_guide,
    io:put_chars("listening\n"),
    accept(Listener).

-spec accept(ssl:sslsocket()) -> no_return().
accept(Listener) ->
    {ok, Socket} = ssl:transport_accept(Listener),
    io:format("~0P~n", [ssl:handshake(Socket), 20]),
    accept(Listener).
