%% The Erlang half of node.rs.
-module(by_node).

-export([forms/0, terms/0, crowd/0, waiting/0, hold/0, release/0, guarded/0, restart/0]).
-export([unfit/0, falls_asleep/1]).

-define(NODE, enclave@localhost).

call(Function, Arguments) -> gen_server:call({donjon, ?NODE}, {Function, Arguments}, 120000).

send(Call) -> {any, ?NODE} ! {call, self(), Call}.

next() -> receive {cnode, Result} -> Result after 120000 -> error(no_answer) end.

holding(Count) -> terms:until(fun() -> call(holding, []) =:= {ok, Count} end).

forms() ->
    pong = net_adm:ping(?NODE),
    {[], [?NODE]} = {nodes(), nodes(hidden)},
    [send(Call) || Call <- [{echo, 1}, {fail}, nonsense, {<<"echo">>, [2]}]],
    [1, {error, {failed, <<"as asked">>}}, {error, {badarg, _}}, [2]] = [next() || _ <- "four"],
    {ok, 3} = call(echo, [3]),
    {ok, 4} = gen_server:call({donjon, ?NODE}, {<<"echo">>, [4]}, infinity),
    {error, {failed, <<"as asked">>}} = call(fail, []),
    {error, {badarg, _}} = call(echo, not_a_list),
    {error, {badarg, _}} = gen_server:call({donjon, ?NODE}, nonsense, infinity),
    5 = erpc:call(?NODE, subject, echo, [5]),
    6 = rpc:call(?NODE, subject, echo, [6], 120000),
    {ok, 7} = erpc:call(?NODE, donjon, call, [echo, [7]]),
    {'EXIT', {{exception, {failed, <<"as asked">>}, []}, _}} =
        (catch erpc:call(?NODE, subject, fail, [])),
    Spawn = spawn_request(?NODE, erlang, halt, []),
    receive {spawn_reply, Spawn, error, notsup} -> ok end,
    {any, ?NODE} ! unknown,
    {ok, 8} = call(echo, [8]),
    {messages, []} = process_info(self(), messages).

unfit() ->
    pong = net_adm:ping(?NODE),
    monitor_node(?NODE, true),
    Huge = <<0:(66 bsl 20)/unit:8>>,
    {error, {limit, _}} = call(echo, [Huge]),
    send({echo, Huge}),
    {error, {limit, _}} = next(),
    {'EXIT', {{exception, {limit, _}, []}, _}} = (catch erpc:call(?NODE, subject, echo, [Huge])),
    {error, {bad_result, _}} = call(twice, []),
    {ok, 1} = call(echo, [1]),
    {messages, []} = process_info(self(), messages).

terms() -> terms:survive(fun(Term) -> call(echo, [Term]) end, handles).

crowd() -> terms:crowd(fun(Term) -> call(echo, [Term]) end).

waiting() ->
    holding(0),
    {'EXIT', {timeout, _}} = (catch gen_server:call({donjon, ?NODE}, {hold, []}, 5)),
    [send(Call) || Call <- [{hold}, {echo, after_it}]],
    %% Other calls pass those that wait, but this process's untagged ones keep their order.
    holding(2),
    {ok, null} = call(release, []),
    [<<"released">>, after_it] = [next(), next()],
    holding(0),
    {messages, []} = process_info(self(), messages).

hold() -> {ok, <<"released">>} = call(hold, []).

release() ->
    holding(3),
    {ok, null} = call(release, []).

falls_asleep(OsPid) ->
    [{ok, N} = call(echo, [N]) || N <- lists:seq(1, 1000)],
    terms:until(fun() -> lists:usort(thread_states(OsPid)) =:= [<<"S">>] end),
    {ok, 0} = call(echo, [0]).

thread_states(OsPid) ->
    Files = filelib:wildcard("/proc/" ++ integer_to_list(OsPid) ++ "/task/*/stat"),
    [
        binary:part(lists:last(string:split(Stat, ") ", trailing)), 0, 1)
     || File <- Files, {ok, Stat} <- [file:read_file(File)]
    ].

guarded() ->
    1 = erpc:call(?NODE, mirror, echo, [1]),
    {ok, 2} = call({mirror, echo}, [2]),
    {error, {refused, _}} = call('mirror:secret', []),
    send({'mirror:secret'}),
    {error, {refused, _}} = next(),
    Halt = fun erlang:halt/0,
    [
        {'EXIT', {{exception, {refused, _}, []}, _}} = (catch erpc:call(?NODE, M, F, A))
     || {M, F, A} <- [{mirror, secret, []}, {erlang, halt, []}, {erlang, apply, [Halt, []]}]
    ],
    {error, {failed, _}} = call('mirror:echo', [Halt]),
    {ok, [_ | _]} = call('mirror:atoms', [<<"few">>, 1000]),
    {error, {bad_result, _}} = call('mirror:atoms', [<<"flood">>, 65000]),
    {'EXIT', {badarg, _}} = (catch binary_to_existing_atom(<<"flood1">>)),
    {ok, [_]} = call('mirror:atoms', [<<"more">>, 1]).

restart() ->
    {error, {interrupted, _}} = call(crash, []),
    holding(0).
