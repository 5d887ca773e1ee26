#!/usr/bin/env escript
%% Answers each request with its path, on 127.0.0.1 and the given port.
-mode(compile).

-spec main([string()]) -> no_return().
main([Port]) ->
    Options = [binary, {ip, loopback}, {packet, http_bin}, {active, false}, {reuseaddr, true}],
    {ok, Listener} = gen_tcp:listen(list_to_integer(Port), [{backlog, 128} | Options]),
    io:format(standard_error, "the server listens on 127.0.0.1:~s~n", [Port]),
    accept(Listener).

-spec accept(gen_tcp:socket()) -> no_return().
accept(Listener) ->
    {ok, Socket} = gen_tcp:accept(Listener),
    spawn(fun() -> serve(Socket, <<>>) end),
    accept(Listener).

-spec serve(gen_tcp:socket(), binary()) -> ok.
serve(Socket, Path) ->
    case gen_tcp:recv(Socket, 0) of
        {ok, {http_request, _, {abs_path, Asked}, _}} ->
            serve(Socket, Asked);
        {ok, {http_header, _, _, _, _}} ->
            serve(Socket, Path);
        {ok, http_eoh} ->
            Length = integer_to_binary(byte_size(Path)),
            _ = gen_tcp:send(Socket, ["HTTP/1.1 200 OK\r\nContent-Length: ", Length, "\r\n\r\n", Path]),
            serve(Socket, <<>>);
        _ ->
            gen_tcp:close(Socket)
    end.
