%% @doc Runs one of OTP's own test suites, in the same way inside an enclave and outside.
%% It is also Common Test's event handler, which notes results, and its hook, which skips cases.
-module(otp_suites).

-export([main/1, run/1]).
-export([init/1, handle_event/2, terminate/2]).
-export([init/2, pre_init_per_testcase/4]).

-include_lib("common_test/include/ct_event.hrl").

-define(RESULTS, "results").

%% Each takes minutes, or gigabytes.
-define(TOO_LONG, [
    {file_SUITE, large_file},
    {file_SUITE, large_write},
    {gen_tcp_misc_SUITE, send_timeout_active},
    {gen_tcp_misc_SUITE, wrapping_oct},
    {port_SUITE, iter_max_ports},
    {prim_file_SUITE, large_write}
]).

-spec main([string()]) -> no_return().
main([Suite, File]) ->
    ok = file:write_file(File, run(list_to_binary(Suite))),
    halt().

%% @doc Gives a line for each case: its name, its result, its seconds and the reason, between tabs.
-spec run(binary()) -> binary().
run(Suite) ->
    {ok, Home} = file:get_cwd(),
    Work = filename:join(Home, binary_to_list(Suite)),
    ok = erl_tar:extract("suites.tar", [{cwd, Work}]),
    Results = filename:join(Work, ?RESULTS),
    ok = file:write_file(Results, <<>>),
    start_distribution(),
    Tests = filename:join(Work, "test"),
    true = code:add_patha(Tests),
    ct:run_test([
        {dir, Tests},
        {suite, binary_to_atom(Suite)},
        {logdir, Work},
        {auto_compile, false},
        %% Speed is for the benchmarks to judge. One case makes half a million writes of a byte.
        {multiply_timetraps, 5},
        {event_handler, {?MODULE, [Results]}},
        {ct_hooks, [?MODULE]}
    ]),
    {ok, Lines} = file:read_file(Results),
    Lines.

%% Many cases start a second node.
start_distribution() ->
    _ = os:cmd(filename:join(os:getenv("BINDIR"), "epmd") ++ " -daemon"),
    start_distribution(50).

start_distribution(Attempts) ->
    case net_kernel:start([suites, shortnames]) of
        {error, {already_started, _}} -> ok;
        {ok, _} -> ok;
        {error, _} when Attempts > 0 -> timer:sleep(100), start_distribution(Attempts - 1)
    end.

init([Results]) ->
    {ok, #{results => Results, groups => [], start => seconds()}}.

handle_event(#event{name = tc_start, data = {_, {init_per_group, Group, _}}}, State) ->
    {ok, State#{groups := [Group | maps:get(groups, State)]}};
handle_event(#event{name = tc_start}, State) ->
    {ok, State#{start := seconds()}};
handle_event(#event{name = tc_done, data = {Suite, Case, Result}}, State) ->
    {ok, finish(Suite, Case, Result, State)};
handle_event(#event{name = Name, data = {Suite, Case, Why}}, State) when
    Name =:= tc_auto_skip; Name =:= tc_user_skip
->
    {ok, finish(Suite, skipped_case(Case), {skipped, Why}, State#{start := seconds()})};
handle_event(_, State) ->
    {ok, State}.

terminate(_, _) ->
    ok.

skipped_case({end_per_group, Group}) -> {end_per_group, Group, []};
skipped_case({init_per_group, Group}) -> {init_per_group, Group, []};
skipped_case({Case, _Group}) -> Case;
skipped_case(Case) -> Case.

finish(_, {end_per_group, Group, _}, _, #{groups := [Group | Outer]} = State) ->
    State#{groups := Outer};
finish(_, Case, _, State) when is_tuple(Case); Case =:= init_per_suite; Case =:= end_per_suite ->
    State;
finish(Suite, Case, Result, #{results := Results, groups := Groups, start := Start} = State) ->
    Name = lists:join(".", [atom_to_list(It) || It <- [Suite | lists:reverse([Case | Groups])]]),
    {Verdict, Why} =
        case Result of
            ok -> {passed, ok};
            _ -> Result
        end,
    Format = "~s\t~s\t~b\t~0tp~n",
    Line = io_lib:format(Format, [Name, Verdict, seconds() - Start, Why], [{chars_limit, 600}]),
    ok = file:write_file(Results, unicode:characters_to_binary(Line), [append]),
    State.

seconds() ->
    erlang:monotonic_time(second).

%% After the suites' own hook, which cannot take a skipped case.
init(_Id, _Options) ->
    {ok, none, 1}.

pre_init_per_testcase(Suite, Case, Config, State) ->
    case lists:member({Suite, Case}, ?TOO_LONG) of
        true -> {{skip, too_long}, State};
        false -> {Config, State}
    end.
