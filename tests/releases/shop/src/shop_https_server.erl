%% @doc Answers every HTTPS request with the configured greeting.
-module(shop_https_server).

-export([start_link/1]).

-define(TIMEOUT_MS, 10_000).

start_link(Port) ->
    {ok, Listener} = ssl:listen(Port, [
        binary,
        {reuseaddr, true},
        {active, false},
        {certfile, "cert.pem"},
        {keyfile, "key.pem"}
    ]),
    {ok, proc_lib:spawn_link(fun() -> accept(Listener) end)}.

accept(Listener) ->
    case ssl:transport_accept(Listener) of
        {ok, Transport} ->
            _ = spawn(fun() -> serve(ssl:handshake(Transport, ?TIMEOUT_MS)) end),
            accept(Listener);
        {error, closed} ->
            ok
    end.

serve({ok, Socket}) ->
    {ok, Greeting} = application:get_env(shop, greeting),
    Body = <<Greeting/binary, " from shop\n">>,
    Length = integer_to_binary(byte_size(Body)),
    _ = ssl:recv(Socket, 0, ?TIMEOUT_MS),
    _ = ssl:send(Socket, ["HTTP/1.0 200 OK\r\nContent-Length: ", Length, "\r\n\r\n", Body]),
    ssl:close(Socket);
serve({error, _} = FailedHandshake) ->
    FailedHandshake.
