%% The Erlang half of nif.rs.
-module(by_nif).

-export([terms/0, crowd/0, errors/0, timeouts/0, dead_callers/0, dead_enclave/0, schedulers/0]).
-export([beam/0, grants/0]).

subject() ->
    {ok, Enclave} = donjon:connect(subject, #{timeout => 120000}),
    Enclave.

echo(Enclave) -> fun(Term) -> donjon:call(Enclave, echo, [Term]) end.

holding(Enclave, Count) ->
    terms:until(fun() -> donjon:call(Enclave, holding, []) =:= {ok, Count} end).

donjon(Arguments) ->
    "0" = os:cmd("\"$DONJON_BIN\" " ++ Arguments ++ " >donjon.log 2>&1; printf $?").

terms() -> terms:survive(echo(subject()), handles).

crowd() ->
    terms:crowd(echo(subject())),
    %% More than a token may have sessions.
    [{ok, 1} = donjon:call(E, echo, [1]) || E <- [subject() || _ <- lists:seq(1, 600)]].

errors() ->
    E = subject(),
    {ok, 1} = donjon:call(element(2, donjon:connect(<<"subject">>)), <<"echo">>, [1]),
    {error, {failed, <<"as asked">>}} = donjon:call(E, fail, []),
    {error, {failed, _}} = donjon:call(E, system, [<<"id">>]),
    {error, {limit, _}} = donjon:call(E, echo, [<<0:(65 bsl 20)/unit:8>>]),
    {error, {limit, _}} = donjon:call(E, echo, [1 bsl (8 * 70000)]),
    {error, {badarg, _}} = donjon:call(E, echo, [1 | 2]),
    {error, {unavailable, Unknown}} = donjon:connect(nobody),
    {0, _} = binary:match(Unknown, <<"no token for `nobody`">>),
    {error, {badarg, _}} = donjon:connect("../subject"),
    {error, {badarg, _}} = donjon:connect(subject, #{tokn => <<>>}),
    {error, {badarg, _}} = donjon:connect(subject, #{token => <<"garbage">>}),
    {error, {badarg, Unread}} = donjon:connect(subject, #{token_file => "none"}),
    <<"cannot read none: no such file or directory">> = Unread,
    {error, {unavailable, _}} = donjon:identity(),
    {ok, 2} = donjon:call(E, echo, [2]).

timeouts() ->
    E = subject(),
    %% More than there are sessions, so one that a timeout kept would show.
    terms:until(fun() ->
        {error, timeout} = donjon:call(E, hold, [], 5),
        {ok, Holding} = donjon:call(E, holding, []),
        Holding >= 20
    end),
    {ok, null} = donjon:call(E, release, []),
    holding(E, 0),
    %% These race their answers.
    Race = fun(N) -> lists:member(donjon:call(E, echo, [N], 0), [{ok, N}, {error, timeout}]) end,
    true = lists:all(Race, lists:seq(1, 500)),
    {ok, last} = donjon:call(E, echo, [last]),
    {messages, []} = process_info(self(), messages).

dead_callers() ->
    Count = fun(What) -> length(element(2, file:list_dir("/proc/self/" ++ What))) end,
    Held = fun() -> [Count("fd"), Count("task")] end,
    {module, _} = code:ensure_loaded(donjon_nif),
    Before = Held(),
    {_, Ref} = spawn_monitor(fun() ->
        E = subject(),
        Callers = [spawn(fun() -> donjon:call(E, hold, [], infinity) end) || _ <- lists:seq(1, 15)],
        holding(E, 15),
        true = hd(Held()) >= hd(Before) + 15,
        [exit(Caller, kill) || Caller <- Callers]
    end),
    receive {'DOWN', Ref, _, _, Reason} -> normal = Reason end,
    terms:until(fun() -> Held() =< Before andalso lists:last(Held()) =< lists:last(Before) end),
    %% The enclave never answered them.
    holding(subject(), 15).

dead_enclave() ->
    E = subject(),
    {_, Ref} = spawn_monitor(fun() -> exit(donjon:call(E, hold, [])) end),
    holding(E, 1),
    {error, {interrupted, _}} = donjon:call(E, crash, []),
    receive {'DOWN', Ref, _, _, Reason} -> {error, {interrupted, _}} = Reason end,
    holding(E, 0),
    donjon("stop subject"),
    {error, {unavailable, _}} = donjon:call(E, echo, [1]),
    {error, {unavailable, _}} = donjon:connect(subject),
    donjon("start native --name subject"),
    {ok, 1} = donjon:call(E, echo, [1]).

%% On one scheduler of each kind, which a waiting call would keep from all else.
schedulers() ->
    E = subject(),
    Hold = fun(Size) -> exit(donjon:call(E, hold, [<<0:Size/unit:8>>])) end,
    Refs = [element(2, spawn_monitor(fun() -> Hold(Size) end)) || Size <- [0, 0, 99999, 99999]],
    holding(E, 4),
    true = {ok, <<0:20000000/unit:8>>} =:= donjon:call(E, zeros, [20000000]),
    {ok, null} = donjon:call(E, release, []),
    [receive {'DOWN', Ref, _, _, Reason} -> {ok, <<"released">>} = Reason end || Ref <- Refs].

beam() ->
    {ok, E} = donjon:connect(mirror, #{timeout => 120000}),
    terms:survive(fun(Term) -> donjon:call(E, {mirror, echo}, [Term]) end, data),
    {ok, [known1]} = donjon:call(E, 'mirror:atoms', [<<"known">>, 1]),
    {error, {bad_result, _}} = donjon:call(E, 'mirror:atoms', [<<"novel">>, 1000]),
    {'EXIT', {badarg, _}} = (catch binary_to_existing_atom(<<"novel1">>)),
    {error, {bad_result, <<"the result holds a fun">>}} = donjon:call(E, 'mirror:function', []),
    %% Nor can a caller make an atom inside.
    {error, {failed, _}} = donjon:call(E, 'mirror:echo', [never_seen_inside]),
    {error, {refused, _}} = donjon:call(E, {erlang, halt}, []).

grants() ->
    {ok, E} = donjon:connect(subject, #{token_file => "narrow.token"}),
    {ok, 1} = donjon:call(E, echo, [1]),
    {error, {refused, _}} = donjon:call(E, holding, []),
    {ok, 0} = donjon:call(subject(), holding, []),
    {error, {badarg, _}} = donjon:connect(other, #{token_file => "narrow.token"}),
    donjon("revoke subject narrow"),
    {error, {refused, _}} = donjon:call(E, echo, [1]).
