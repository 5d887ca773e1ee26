%% The distribution protocol of a cluster's members, as net_kernel calls for it.
%%
%% Nothing listens here, and there is no epmd. Connections come from donjon_cluster, and the member
%% at the other end is already authenticated.
-module(donjon_dist).

-export([listen/2, accept/1, accept_connection/5, setup/5, close/1, select/1, address/0]).

-include_lib("kernel/include/net_address.hrl").
-include_lib("kernel/include/dist_util.hrl").

-spec listen(atom(), string()) -> {ok, {donjon, #net_address{}, -1}}.
listen(_Name, _Host) ->
    %% Embedded mode loads nothing on demand.
    _ = [
        {module, Module} = code:load_abs("/work/agent/" ++ atom_to_list(Module))
     || Module <- [donjon_enclave, donjon_cluster, donjon_link], not erlang:module_loaded(Module)
    ],
    %% With -1, net_kernel picks the creation.
    {ok, {donjon, address(), -1}}.

-spec address() -> #net_address{}.
address() ->
    #net_address{address = {{0, 0, 0, 0}, 0}, host = "donjon", protocol = donjon, family = donjon}.

-spec accept(donjon) -> pid().
accept(donjon) ->
    donjon_cluster:start_link(self()).

-spec close(donjon) -> ok.
close(donjon) ->
    ok.

-spec select(node()) -> true.
select(_Node) ->
    true.

-spec accept_connection(pid(), {node(), donjon_link:link()}, node(), [node()], timeout()) -> pid().
accept_connection(_Acceptor, {Node, Link}, Self, Allowed, Time) ->
    Kernel = self(),
    spawn_handshake(fun() ->
        Timer = dist_util:start_timer(Time),
        Data = handshake(Link, Kernel, Self, Timer),
        Allowed =:= [] orelse dist_util:is_allowed(Node, Allowed) orelse exit(shutdown),
        %% A member may claim only the name that the roster gives its key.
        dist_util:handshake_other_started(Data#hs_data{allowed = [Node]})
    end).

-spec setup(node(), atom(), node(), atom(), timeout()) -> pid().
setup(Node, Type, Self, _NameDomain, Time) ->
    Kernel = self(),
    spawn_handshake(fun() ->
        Timer = dist_util:start_timer(Time),
        Data = handshake(donjon_cluster:dial(Node), Kernel, Self, Timer),
        dist_util:reset_timer(Timer),
        dist_util:handshake_we_started(Data#hs_data{
            other_node = Node, other_version = 6, request_type = Type
        })
    end).

-dialyzer({no_return, [accept_connection/5, setup/5]}).

-spec spawn_handshake(fun(() -> no_return())) -> pid().
spawn_handshake(Work) ->
    Pid = spawn_opt(Work, [link, {priority, max}]),
    true = is_pid(Pid),
    Pid.

-spec handshake(donjon_link:link(), pid(), node(), pid()) -> #hs_data{}.
handshake(Link, Kernel, Self, Timer) ->
    ok = donjon_link:own(Link),
    #hs_data{
        kernel_pid = Kernel,
        this_node = Self,
        socket = Link,
        timer = Timer,
        this_flags = 0,
        f_send = fun donjon_link:send/2,
        f_recv = fun(It, _Length, _Timeout) -> donjon_link:recv(It) end,
        f_setopts_pre_nodeup = fun(_) -> ok end,
        f_setopts_post_nodeup = fun(_) -> ok end,
        f_getll = fun donjon_link:controller/1,
        f_address = fun(_, _) -> address() end,
        f_handshake_complete = fun(It, _Node, Handle) -> donjon_link:carry(It, Handle) end,
        mf_tick = fun donjon_link:tick/1,
        mf_getstat = fun donjon_link:counts/1
    }.
