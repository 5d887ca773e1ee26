%% Keeps the node connected to every member on the roster, and passes a new roster on to them.
-module(donjon_cluster).

-export([start_link/1, dial/1]).

%% How often members that are missing are tried again.
-define(RETRY, 1000).
%% How long to wait before a link's descriptor is released. A port that has ended may still be
%% letting go of it.
-define(RELEASE_DELAY, 5000).

-record(state, {
    kernel :: pid(),
    members = [] :: [node()],
    roster = <<>> :: binary(),
    %% The process that waits for a connection to each node.
    dials = #{} :: #{node() => pid()},
    %% The nodes that this process is connecting to.
    tries = #{} :: #{node() => reference()}
}).

-spec start_link(pid()) -> pid().
start_link(Kernel) ->
    Pid = spawn_link(fun() -> init(Kernel) end),
    true = register(?MODULE, Pid),
    Pid.

-dialyzer({no_return, start_link/1}).

%% Exits if the node is no member, or cannot be reached.
-spec dial(node()) -> donjon_link:link().
dial(Node) ->
    ?MODULE ! {dial, Node, self()},
    ok = donjon_enclave:dial(atom_to_binary(Node)),
    receive
        {?MODULE, {ok, Link}} -> Link;
        {?MODULE, error} -> exit(shutdown);
        {_Timer, timeout} -> exit(shutdown)
    end.

-spec init(pid()) -> no_return().
init(Kernel) ->
    _ = process_flag(priority, max),
    ok = net_kernel:monitor_nodes(true, [{node_type, all}]),
    ok = donjon_enclave:attach_cluster(),
    self() ! retry,
    loop(#state{kernel = Kernel}).

-spec loop(#state{}) -> no_return().
loop(State) ->
    receive
        Message -> loop(handle(Message, State))
    end.

-spec handle(term(), #state{}) -> #state{}.
handle({roster, Members, Roster}, State) ->
    _ = [send_roster(Node, Roster) || Roster =/= State#state.roster, Node <- nodes(connected)],
    connect(State#state{members = Members -- [node()], roster = Roster});
handle({nodeup, Node, _}, State) ->
    send_roster(Node, State#state.roster),
    State;
handle({heard, Roster}, State) when Roster =/= State#state.roster ->
    ok = donjon_enclave:hear_of(Roster),
    State;
handle(retry, State) ->
    _ = erlang:send_after(?RETRY, self(), retry),
    connect(State);
handle({{tried, Node}, _, process, _, _}, State) ->
    State#state{tries = maps:remove(Node, State#state.tries)};
handle({dial, Node, From}, State) ->
    State#state{dials = maps:put(Node, From, State#state.dials)};
handle({unreachable, Node}, State) ->
    answer(Node, error, State);
handle({dialled, Node, Id, Descriptor, Family}, State) ->
    %% A dial is given up when that member's own connection comes first.
    From = maps:get(Node, State#state.dials, nobody),
    case is_pid(From) andalso is_process_alive(From) of
        true -> answer(Node, open(Id, Descriptor, Family), State);
        false -> handle({release, Id}, State)
    end;
handle({accepted, Node, Id, Descriptor, Family}, State) ->
    _ = [
        State#state.kernel ! {accept, self(), {Node, Link}, donjon, donjon}
     || {ok, Link} <- [open(Id, Descriptor, Family)]
    ],
    State;
handle({{ended, Id}, _, process, _, _}, State) ->
    ok = donjon_enclave:hang_up(Id),
    _ = erlang:send_after(?RELEASE_DELAY, self(), {release, Id}),
    State;
handle({release, Id}, State) ->
    ok = donjon_enclave:release(Id),
    State;
handle(_, State) ->
    State.

-spec open(non_neg_integer(), integer(), inet | inet6 | local) -> {ok, donjon_link:link()} | error.
open(Id, Descriptor, Family) ->
    case donjon_link:open(Id, Descriptor, Family) of
        {ok, Link} ->
            {ok, Controller} = donjon_link:controller(Link),
            _ = monitor(process, Controller, [{tag, {ended, Id}}]),
            {ok, Link};
        error ->
            ok = donjon_enclave:release(Id),
            error
    end.

-spec answer(node(), {ok, donjon_link:link()} | error, #state{}) -> #state{}.
answer(Node, Result, State) ->
    case maps:take(Node, State#state.dials) of
        {From, Others} ->
            From ! {?MODULE, Result},
            State#state{dials = Others};
        error ->
            State
    end.

-spec connect(#state{}) -> #state{}.
connect(#state{members = Members, tries = Tries} = State) ->
    Missing = (Members -- nodes(connected)) -- maps:keys(Tries),
    Try = fun(Node) ->
        Options = [{monitor, [{tag, {tried, Node}}]}],
        {_, Monitor} = spawn_opt(net_kernel, connect_node, [Node], Options),
        {Node, Monitor}
    end,
    State#state{tries = maps:merge(Tries, maps:from_list(lists:map(Try, Missing)))}.

%% Sends the roster from a separate process, since a send may block on a busy connection.
-spec send_roster(node(), binary()) -> ok.
send_roster(Node, Roster) ->
    _ = spawn(erlang, send, [{?MODULE, Node}, {heard, Roster}, [noconnect]]),
    ok.
