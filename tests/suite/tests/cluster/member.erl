%% Ordinary distributed Erlang, which the tests run in each member.
-module(member).
-export([eval/1, rpc/0, names/0, groups/0, monitors/0, flood/0, replicate/0, put/2, get/1]).
-export([watch/0, losses/0, reconnect/2]).

eval(Text) ->
    {ok, Tokens, _} = erl_scan:string(unicode:characters_to_list(Text) ++ "."),
    {ok, Expressions} = erl_parse:parse_exprs(Tokens),
    {value, Value, _} = erl_eval:exprs(Expressions, []),
    Value.

everyone() -> lists:sort([node() | nodes()]).

idle(Node) -> spawn(Node, timer, sleep, [infinity]).

rpc() -> [Node || {ok, Node} <- erpc:multicall(everyone(), erlang, node, [])].

%% Where each node finds a global name.
names() ->
    [ok = erpc:call(Node, global, sync, []) || Node <- everyone()],
    yes = global:register_name(one, idle(node())),
    [node(erpc:call(Node, global, whereis_name, [one])) || Node <- everyone()].

%% The nodes of a group's members, once all have shown up here.
groups() ->
    [{ok, _} = erpc:call(Node, pg, start, [pg]) || Node <- everyone()],
    [ok = erpc:call(Node, pg, join, [all, idle(Node)]) || Node <- everyone()],
    await_group(length(everyone())).

await_group(Size) ->
    case pg:get_members(all) of
        Members when length(Members) =:= Size -> lists:sort([node(Pid) || Pid <- Members]);
        _ -> receive after 10 -> await_group(Size) end
    end.

monitors() ->
    Monitors = [element(2, spawn_monitor(Node, erlang, exit, [Node])) || Node <- everyone()],
    [receive {'DOWN', Monitor, _, _, Reason} -> Reason end || Monitor <- Monitors].

%% Messages from nothing to several megabytes, in both directions at once. Gives how many came back.
flood() ->
    Sizes = lists:seq(0, 2000) ++ [16383, 16384, 65536, 131071, 131072, 131073, 5000000],
    Messages = [rand:bytes(Size) || Size <- Sizes],
    Self = self(),
    Echo = spawn_link(hd(nodes()), fun() -> [receive It -> Self ! {echo, It} end || _ <- Sizes] end),
    [Echo ! Message || Message <- Messages],
    Messages = [receive {echo, Back} -> Back end || _ <- Sizes],
    length(Messages).

replicate() ->
    ok = mnesia:create_schema(everyone()),
    [ok = erpc:call(Node, mnesia, start, []) || Node <- everyone()],
    {atomic, ok} = mnesia:create_table(item, [{disc_copies, everyone()}]),
    ok.

put(Key, Value) ->
    {atomic, ok} = mnesia:sync_transaction(fun() -> mnesia:write({item, Key, Value}) end),
    ok.

%% From this node's own copy.
get(Key) ->
    ok = mnesia:start(),
    ok = mnesia:wait_for_tables([item], infinity),
    [Value || {item, _, Value} <- ets:lookup(item, Key)].

watch() ->
    Self = self(),
    Watcher = spawn(fun() ->
        Self ! net_kernel:monitor_nodes(true),
        timer:sleep(infinity)
    end),
    register(watcher, Watcher),
    receive ok -> ok end.

%% The nodes that have gone down since watch/0.
losses() ->
    {messages, Messages} = process_info(whereis(watcher), messages),
    lists:usort([Node || {nodedown, Node} <- Messages]).

reconnect(_Node, 0) ->
    ok;
reconnect(Node, Times) ->
    disconnect_node(Node),
    case catch erpc:call(Node, erlang, node, []) of
        Node -> reconnect(Node, Times - 1);
        _ -> reconnect(Node, Times)
    end.
