%% Keeps ordinary distribution on the workload's own loopback, since it is remote code execution.
%%
%% The boot script starts this before the kernel application, so it uses only preloaded modules
%% and the application controller.
-module(donjon_loopback).

-export([start/0]).

%% Before the launcher lets the first visitor through to a port, it asks on this socket whether the
%% port is one of distribution.
-define(SOCKET, {local, <<0, "donjon-distribution">>}).
-define(PATIENCE, 5000).

-spec start() -> ok.
start() ->
    Options = application:get_env(kernel, inet_dist_connect_options, []),
    Confined = [{bind_to_device, <<"lo">>} | Options],
    ok = application:set_env(kernel, inet_dist_connect_options, Confined, [{persistent, true}]),
    {ok, Listener} = prim_inet:open(tcp, local, stream),
    ok = prim_inet:setopts(Listener, [{mode, binary}, {active, false}]),
    {ok, _} = prim_inet:bind(Listener, ?SOCKET, 0),
    ok = prim_inet:listen(Listener, 128),
    Server = spawn(fun() -> receive go -> serve(Listener) end end),
    true = port_connect(Listener, Server),
    true = unlink(Listener),
    Server ! go,
    ok.

-dialyzer({no_return, start/0}).

-spec serve(port()) -> no_return().
serve(Listener) ->
    case prim_inet:accept(Listener) of
        {ok, Socket} ->
            _ = [
                prim_inet:send(Socket, [answer(is_distribution(Port))])
             || {ok, <<Port:16>>} <- [prim_inet:recv(Socket, 2, ?PATIENCE)]
            ],
            ok = prim_inet:close(Socket);
        %% The node has run out of descriptors, which may pass.
        {error, _} ->
            receive after 100 -> ok end
    end,
    serve(Listener).

-spec answer(boolean()) -> 0 | 1.
answer(true) -> 1;
answer(false) -> 0.

%% This node's listener belongs to net_kernel, whatever the carrier. Other nodes in the sandbox
%% register their ports with epmd.
-spec is_distribution(inet:port_number()) -> boolean().
is_distribution(Number) ->
    Kernel = {connected, whereis(net_kernel)},
    Own = [
        Port
     || Socket <- erlang:ports(),
        erlang:port_info(Socket, connected) =:= Kernel,
        {ok, {_, Port}} <- [prim_inet:sockname(Socket)]
    ],
    lists:member(Number, Own) orelse lists:keymember(Number, 2, registered_nodes()).

-spec registered_nodes() -> [{string(), inet:port_number()}].
registered_nodes() ->
    try erl_epmd:names({127, 0, 0, 1}) of
        {ok, Nodes} -> Nodes;
        {error, _} -> []
    catch
        %% The kernel application has not started yet.
        _:_ -> []
    end.
