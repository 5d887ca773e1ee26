%% @doc One HTTPS request to a verified server.
-module(shop_https_client).

-export([get_body/3]).

-define(TIMEOUT_MS, 10_000).

get_body(Host, Port, CaFile) ->
    Options = [
        binary,
        {active, false},
        {verify, verify_peer},
        {cacertfile, CaFile},
        {customize_hostname_check, [{match_fun, public_key:pkix_verify_hostname_match_fun(https)}]}
    ],
    {ok, Socket} = ssl:connect(Host, Port, Options, ?TIMEOUT_MS),
    ok = ssl:send(Socket, ["GET / HTTP/1.0\r\nHost: ", Host, "\r\n\r\n"]),
    [_Head, Body] = binary:split(read_to_end(Socket, <<>>), <<"\r\n\r\n">>),
    Body.

read_to_end(Socket, Received) ->
    case ssl:recv(Socket, 0, ?TIMEOUT_MS) of
        {ok, Data} -> read_to_end(Socket, <<Received/binary, Data/binary>>);
        {error, closed} -> Received
    end.
