%% @doc Holds the secret list, checks events against it, and lets one batch out per tick.
%%
%% The matchers of connected nodes keep in step. Each is told of every event and every batch, so
%% what passes between them does not depend on what matched.
-module(watchlist_matcher).
-behaviour(gen_server).

-export([start_link/1, replace/1, observe/1, stats/0, collect/0]).
-export([init/1, handle_call/3, handle_cast/2, handle_info/2, format_status/1]).

-define(PEER_TIMEOUT_MS, 5000).

-record(state, {
    list_file :: file:filename(),
    tick_ms :: pos_integer(),
    edition :: watchlist_file:edition(),
    listed :: sets:set(watchlist_event:phone_number()),
    outbox :: watchlist_outbox:outbox(),
    collectors = [] :: [{Monitor :: reference(), gen_server:from()}],
    events = 0 :: non_neg_integer(),
    malformed = 0 :: non_neg_integer()
}).

-type state() :: #state{}.
-type status() :: #{state => term(), message => term(), reason => term(), log => list()}.

-spec start_link(watchlist_app:config()) -> gen_server:start_ret().
start_link(Config) ->
    gen_server:start_link({local, ?MODULE}, ?MODULE, Config, []).

%% @doc Waits for the other nodes too. One that is missed catches up when it next connects.
-spec replace([watchlist_event:phone_number()]) -> {ok, non_neg_integer()} | {error, term()}.
replace(Numbers) ->
    case call({replace, Numbers}) of
        {ok, {_Version, Distinct} = Edition} ->
            _ = gen_server:multi_call(nodes(), ?MODULE, {adopt, Edition}, ?PEER_TIMEOUT_MS),
            {ok, length(Distinct)};
        {error, _} = Error ->
            Error
    end.

%% @doc Answers the same whether or not the event matched.
-spec observe({ok, watchlist_event:event()} | malformed) -> ok.
observe(Parsed) ->
    tell(nodes(), {observe, Parsed}),
    call({observe, Parsed}).

-spec stats() -> #{binary() => non_neg_integer()}.
stats() ->
    call(stats).

-spec collect() -> watchlist_outbox:batch().
collect() ->
    call(collect).

-spec init(watchlist_app:config()) -> {ok, state()} | {stop, term()}.
init(#{list_file := File, tick_ms := TickMs, batch_size := BatchSize, max_backlog := Backlog}) ->
    %% Keeps this process's memory out of traces and crash dumps.
    process_flag(sensitive, true),
    case watchlist_file:load(File) of
        {ok, {_Version, Numbers} = Edition} ->
            schedule_tick(TickMs),
            ok = net_kernel:monitor_nodes(true),
            tell(nodes(), {compare, node(), Edition}),
            {ok, #state{
                list_file = File,
                tick_ms = TickMs,
                edition = Edition,
                listed = to_set(Numbers),
                outbox = watchlist_outbox:new(BatchSize, Backlog)
            }};
        {error, Reason} ->
            {stop, {cannot_load_list, Reason}}
    end.

-spec handle_call(term(), gen_server:from(), state()) ->
    {reply, term(), state()} | {noreply, state()}.
handle_call({replace, Numbers}, From, #state{edition = {Version, _}} = State) ->
    %% By the clock too, so that the later change wins after a partition.
    Edition = {max(Version + 1, os:system_time(millisecond)), lists:usort(Numbers)},
    handle_call({adopt, Edition}, From, State);
handle_call({adopt, Edition}, _From, State) ->
    {Result, Next} = adopt(Edition, State),
    {reply, Result, Next};
handle_call({observe, Parsed}, _From, State) ->
    {reply, ok, count(Parsed, State)};
handle_call(stats, _From, State) ->
    Stats = #{
        <<"listed">> => sets:size(State#state.listed),
        <<"events">> => State#state.events,
        <<"malformed">> => State#state.malformed
    },
    {reply, Stats, State};
handle_call(collect, {Pid, _} = From, #state{collectors = Collectors} = State) ->
    {noreply, State#state{collectors = Collectors ++ [{monitor(process, Pid), From}]}}.

-spec handle_cast(term(), state()) -> {noreply, state()}.
handle_cast(_Unexpected, State) ->
    {noreply, State}.

-spec handle_info(term(), state()) -> {noreply, state()}.
handle_info(tick, #state{tick_ms = TickMs} = State) ->
    schedule_tick(TickMs),
    {noreply, release_batch(State)};
handle_info({peer, Message}, State) ->
    {noreply, hear(Message, State)};
handle_info({nodeup, Node}, State) ->
    tell([Node], {compare, node(), State#state.edition}),
    {noreply, State};
handle_info({'DOWN', Monitor, process, _, _}, #state{collectors = Collectors} = State) ->
    {noreply, State#state{collectors = lists:keydelete(Monitor, 1, Collectors)}};
handle_info(_Unexpected, State) ->
    {noreply, State}.

%% @doc Keeps the list and the matches out of crash reports.
-spec format_status(status()) -> status().
format_status(Status) ->
    maps:map(
        fun
            (log, _) -> [];
            (reason, Reason) -> Reason;
            (_StateOrMessage, _) -> redacted
        end,
        Status
    ).

-spec call(term()) -> term().
call(Request) ->
    gen_server:call(?MODULE, Request, infinity).

%% Never waits: a node that has stopped answering must not hold this one up.
-spec tell([node()], term()) -> ok.
tell(Nodes, Message) ->
    Send = fun(Node) -> erlang:send({?MODULE, Node}, {peer, Message}, [nosuspend, noconnect]) end,
    lists:foreach(Send, Nodes).

-spec hear(term(), state()) -> state().
hear({observe, Parsed}, State) ->
    count(Parsed, State);
hear({released, Batch}, #state{outbox = Outbox} = State) ->
    State#state{outbox = watchlist_outbox:forget(Batch, Outbox)};
hear({compare, Node, Theirs}, #state{edition = Ours} = State) when Theirs < Ours ->
    tell([Node], {compare, node(), Ours}),
    State;
hear({compare, _Node, Theirs}, State) ->
    element(2, adopt(Theirs, State)).

-spec adopt(watchlist_file:edition(), state()) ->
    {{ok, watchlist_file:edition()} | {error, term()}, state()}.
adopt(Edition, #state{edition = Known} = State) when Edition =< Known ->
    {{ok, Known}, State};
adopt({_Version, Numbers} = Edition, State) ->
    case watchlist_file:save(State#state.list_file, Edition) of
        ok -> {{ok, Edition}, State#state{edition = Edition, listed = to_set(Numbers)}};
        {error, _} = Error -> {Error, State}
    end.

-spec count({ok, watchlist_event:event()} | malformed, state()) -> state().
count({ok, Event}, #state{events = Events} = State) ->
    keep_if_listed(Event, State#state{events = Events + 1});
count(malformed, #state{malformed = Malformed} = State) ->
    State#state{malformed = Malformed + 1}.

-spec to_set([watchlist_event:phone_number()]) -> sets:set(watchlist_event:phone_number()).
to_set(Numbers) ->
    sets:from_list(Numbers, [{version, 2}]).

-spec keep_if_listed(watchlist_event:event(), state()) -> state().
keep_if_listed(#{caller := Caller, callee := Callee} = Event, #state{listed = Listed} = State) ->
    case sets:is_element(Caller, Listed) orelse sets:is_element(Callee, Listed) of
        true -> State#state{outbox = watchlist_outbox:add(Event, State#state.outbox)};
        false -> State
    end.

-spec release_batch(state()) -> state().
release_batch(#state{collectors = []} = State) ->
    State;
release_batch(#state{collectors = [{Monitor, From} | Waiting], outbox = Outbox} = State) ->
    {Batch, Rest} = watchlist_outbox:take_batch(Outbox),
    demonitor(Monitor, [flush]),
    tell(nodes(), {released, Batch}),
    gen_server:reply(From, Batch),
    State#state{collectors = Waiting, outbox = Rest}.

%% Ticks fall on multiples of the period, so time spent on matches never shifts them.
-spec schedule_tick(pos_integer()) -> ok.
schedule_tick(TickMs) ->
    Next = (floor(erlang:monotonic_time(millisecond) / TickMs) + 1) * TickMs,
    _ = erlang:send_after(Next, self(), tick, [{abs, true}]),
    ok.
