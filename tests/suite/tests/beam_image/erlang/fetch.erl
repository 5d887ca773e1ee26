%% Prints how a TLS server's page begins, or why the server was not trusted.
-module(fetch).
-export([main/1]).

main([Port | CaFile]) ->
    {ok, _} = application:ensure_all_started(ssl),
    Options = [binary, {active, false}, {verify, verify_peer}, {log_level, none}, trust(CaFile)],
    case ssl:connect("localhost", list_to_integer(Port), Options) of
        {ok, Socket} ->
            ok = ssl:send(Socket, "GET / HTTP/1.0\r\n\r\n"),
            {ok, Start} = ssl:recv(Socket, 12),
            io:format("~s~n", [Start]);
        {error, {tls_alert, {Alert, _}}} ->
            io:format("~s~n", [Alert])
    end.

trust([]) -> {cacerts, public_key:cacerts_get()};
trust([File]) -> {cacertfile, File}.
