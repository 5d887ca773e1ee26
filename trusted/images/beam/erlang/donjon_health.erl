%% Tells the core whether a release is up, and which one it is.
-module(donjon_health).

-export([await_started/1, check/4, release/0]).

-define(POLL, 10).
%% How long a check is repeated, the pause between tries, and how long the server has for each
%% answer.
-define(CHECK_PATIENCE, 30000).
-define(CHECK_PAUSE, 200).
-define(ANSWER_PATIENCE, 10000).

%% Whether the release's `-s' and `-eval' code has returned in time.
-spec await_started(integer()) -> boolean().
await_started(Milliseconds) ->
    case init:get_status() of
        {started, _} ->
            true;
        {starting, _} when Milliseconds =< 0 ->
            false;
        {starting, _} ->
            receive after ?POLL -> await_started(Milliseconds - ?POLL) end;
        %% Wait for the node's exit, which tells the owner more than this error could.
        {stopping, _} ->
            receive after 10000 -> throw({donjon, <<"the release is stopping">>}) end
    end.

%% The name and the version, which a hot upgrade may have changed since the boot.
-spec release() -> [binary()].
release() ->
    Known = [It || is_pid(whereis(release_handler)), It <- apply(release_handler, which_releases, [])],
    Running = [{N, V} || Wanted <- [current, permanent], {N, V, _, Status} <- Known, Status =:= Wanted],
    {Name, Version} = hd(Running ++ [init:script_id()]),
    [iolist_to_binary(unicode:characters_to_binary(Text)) || Text <- [Name, Version]].

%% Asks the node's own loopback until the answer is a success or a redirection.
-spec check(boolean(), binary(), inet:port_number(), binary()) -> ok.
check(IsTls, Host, Port, Path) ->
    Authority = [Host | [[$:, integer_to_list(Port)] || Port =/= 80, Port =/= 443]],
    Request = ["GET ", Path, " HTTP/1.1\r\nHost: ", Authority, "\r\nConnection: close\r\n\r\n"],
    IsTls andalso whereis(ssl_sup) =:= undefined andalso
        throw({donjon, <<"the check needs the ssl application; give it an http:// URL">>}),
    Deadline = erlang:monotonic_time(millisecond) + ?CHECK_PATIENCE,
    repeat(fun() -> status(IsTls, Host, Port, Request) end, Port, Deadline).

-spec repeat(fun(() -> {ok, integer()} | {error, term()}), inet:port_number(), integer()) -> ok.
repeat(Ask, Port, Deadline) ->
    case {Ask(), erlang:monotonic_time(millisecond) < Deadline} of
        {{ok, Status}, _} when Status >= 200, Status < 400 ->
            ok;
        {_, true} ->
            receive after ?CHECK_PAUSE -> repeat(Ask, Port, Deadline) end;
        {{ok, Status}, false} ->
            throw({donjon, <<"the check was answered with status ", (integer_to_binary(Status))/binary>>});
        {{error, Reason}, false} ->
            Why = io_lib:format("the check got no answer on port ~b: ~0P", [Port, Reason, 10]),
            throw({donjon, iolist_to_binary(Why)})
    end.

-spec status(boolean(), binary(), inet:port_number(), iolist()) -> {ok, integer()} | {error, term()}.
status(IsTls, Host, Port, Request) ->
    case connect(Port, [{127, 0, 0, 1}, {0, 0, 0, 0, 0, 0, 0, 1}]) of
        {ok, Socket} ->
            try
                exchange(secure(IsTls, Socket, Host), Request)
            after
                gen_tcp:close(Socket)
            end;
        Failure ->
            Failure
    end.

%% The socket is bound to the loopback device, so that it cannot be relayed to a port of the host's.
-spec connect(inet:port_number(), [inet:ip_address()]) -> {ok, gen_tcp:socket()} | {error, term()}.
connect(_, []) ->
    {error, econnrefused};
connect(Port, [Address | Others]) ->
    Options = [binary, {active, false}, {bind_to_device, <<"lo">>}],
    case gen_tcp:connect(Address, Port, Options, ?ANSWER_PATIENCE) of
        {ok, Socket} -> {ok, Socket};
        {error, _} -> connect(Port, Others)
    end.

%% The peer is this very sandbox, so its certificate has nothing to prove.
-spec secure(boolean(), gen_tcp:socket(), binary()) -> {module(), term()} | {error, term()}.
secure(false, Socket, _) ->
    ok = inet:setopts(Socket, [{packet, http_bin}]),
    {gen_tcp, Socket};
secure(true, Socket, Host) ->
    Options = [{verify, verify_none}, {server_name_indication, binary_to_list(Host)}, {packet, http_bin}],
    case apply(ssl, connect, [Socket, Options, ?ANSWER_PATIENCE]) of
        {ok, Secured} -> {ssl, Secured};
        Failure -> Failure
    end.

-spec exchange({module(), term()} | {error, term()}, iolist()) -> {ok, integer()} | {error, term()}.
exchange({error, _} = Failure, _) ->
    Failure;
exchange({Transport, Socket}, Request) ->
    _ = Transport:send(Socket, Request),
    case Transport:recv(Socket, 0, ?ANSWER_PATIENCE) of
        {ok, {http_response, _, Status, _}} -> {ok, Status};
        {ok, _} -> {error, not_http};
        Failure -> Failure
    end.
