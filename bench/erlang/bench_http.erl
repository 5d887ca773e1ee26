%% @doc Two HTTP servers, which answer each request with the same short text.
-module(bench_http).

-export([bare/1, inets/1, do/1]).

-define(BODY, "hello\n").

%% @doc As little as a server can do, so that the path to it counts for as much as it can.
bare(Port) ->
    Options = [binary, {packet, http_bin}, {active, false}, {reuseaddr, true}, {backlog, 128}],
    {ok, Listener} = gen_tcp:listen(Port, Options),
    ok = gen_tcp:controlling_process(Listener, spawn(timer, sleep, [infinity])),
    spawn(fun() -> accept(Listener) end),
    Port.

accept(Listener) ->
    {ok, Socket} = gen_tcp:accept(Listener),
    spawn(fun() -> accept(Listener) end),
    serve(Socket).

serve(Socket) ->
    case gen_tcp:recv(Socket, 0) of
        {ok, http_eoh} ->
            _ = gen_tcp:send(Socket, <<"HTTP/1.1 200 OK\r\ncontent-length: 6\r\n\r\n", ?BODY>>),
            serve(Socket);
        {ok, _} ->
            serve(Socket);
        {error, _} ->
            ok
    end.

%% @doc OTP's own server.
inets(Port) ->
    %% It sends the head and the body apart, and the body would wait for an acknowledgement.
    ok = application:set_env(kernel, inet_default_listen_options, [{nodelay, true}]),
    {ok, _} = application:ensure_all_started(inets),
    {ok, _} = inets:start(httpd, [
        {port, Port},
        {server_name, "localhost"},
        {server_root, "."},
        {document_root, "."},
        {modules, [?MODULE]}
    ]),
    Port.

do(_Request) ->
    {proceed, [{response, {response, [{code, 200}, {content_length, "6"}], ?BODY}}]}.
