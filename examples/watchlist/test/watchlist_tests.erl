%% The whole application, through its socket and the owner's functions.
-module(watchlist_tests).

-include_lib("eunit/include/eunit.hrl").

-define(TICK_MS, 50).
-define(LISTED, <<"+99912345">>).

application_test_() ->
    Tests = [
        fun either_party_matches/0,
        fun the_host_gets_no_answer/0,
        fun a_long_line_ends_only_its_connection/0,
        fun one_batch_leaves_per_tick/0,
        fun a_dead_collector_takes_no_matches/0,
        fun the_list_survives_a_restart/0,
        fun a_refused_list_leaves_the_old_one/0,
        fun status_reports_hide_the_list/0
    ],
    %% EUnit's own five seconds are too few for a disk that is busy.
    {foreach, fun start/0, fun stop/1, [{timeout, 120, Test} || Test <- Tests]}.

either_party_matches() ->
    stream([?LISTED, ",+2,1\n+3,+4,2\nnoise\n+5,", ?LISTED, ",3\n"]),
    ?assertEqual([<<"1">>, <<"3">>], collect_times()),
    ?assertEqual([], collect_times()),
    ?assertEqual(#{<<"listed">> => 1, <<"events">> => 3, <<"malformed">> => 1}, watchlist:stats()).

the_host_gets_no_answer() ->
    ?assertEqual({error, closed}, stream([?LISTED, ",+2,1\n"])),
    ?assertEqual({error, closed}, stream("+3,+4,2\n")).

a_long_line_ends_only_its_connection() ->
    stream([binary:copy(<<"9">>, 200), "\n", ?LISTED, ",+2,1\n"]),
    stream([?LISTED, ",+2,2\n"]),
    ?assertEqual([<<"2">>], collect_times()).

one_batch_leaves_per_tick() ->
    Started = erlang:monotonic_time(millisecond),
    Collectors = [spawn_monitor(fun watchlist:collect/0) || _ <- lists:seq(1, 5)],
    lists:foreach(fun({_, Monitor}) -> ?assertEqual(normal, exit_reason(Monitor)) end, Collectors),
    ?assert(erlang:monotonic_time(millisecond) - Started >= 3 * ?TICK_MS).

a_dead_collector_takes_no_matches() ->
    {_, Monitor} = spawn_monitor(gen_server, send_request, [watchlist_matcher, collect]),
    normal = exit_reason(Monitor),
    stream([?LISTED, ",+2,1\n"]),
    ?assertEqual([<<"1">>], collect_times()).

the_list_survives_a_restart() ->
    ok = application:stop(watchlist),
    ok = application:start(watchlist),
    stream([?LISTED, ",+2,1\n"]),
    ?assertEqual([<<"1">>], collect_times()).

a_refused_list_leaves_the_old_one() ->
    ?assertError(expected_a_list_of_phone_numbers, watchlist:set([<<"+1">>, 2])),
    ?assertError(expected_a_list_of_phone_numbers, watchlist:set(<<"+1">>)),
    {ok, File} = application:get_env(watchlist, list_file),
    ok = file:make_dir(File ++ ".new"),
    ?assertError({cannot_save_list, eisdir}, watchlist:set([])),
    ?assertMatch(#{<<"listed">> := 1}, watchlist:stats()).

status_reports_hide_the_list() ->
    ?assertNotEqual(nomatch, find_listed(sys:get_state(watchlist_matcher))),
    ?assertEqual(nomatch, find_listed(sys:get_status(watchlist_matcher))).

start() ->
    Folder = string:trim(os:cmd("mktemp -d")),
    true = os:putenv("WATCHLIST_PORT", integer_to_list(free_port())),
    ok = logger:set_module_level(application_controller, warning),
    ok = application:set_env([
        {watchlist, [
            {list_file, filename:join(Folder, "list")},
            {tick_ms, ?TICK_MS},
            {batch_size, 4},
            {max_backlog, 100},
            {max_connections, 1}
        ]}
    ]),
    ok = application:start(watchlist),
    1 = watchlist:set([?LISTED, ?LISTED]),
    Folder.

stop(Folder) ->
    ok = application:stop(watchlist),
    ok = file:del_dir_r(Folder).

free_port() ->
    {ok, Listener} = gen_tcp:listen(0, [{ip, loopback}]),
    {ok, Port} = inet:port(Listener),
    ok = gen_tcp:close(Listener),
    Port.

%% Returns what came back, once the application has read everything and hung up.
stream(Lines) ->
    Port = list_to_integer(os:getenv("WATCHLIST_PORT")),
    {ok, Socket} = gen_tcp:connect({127, 0, 0, 1}, Port, [{active, false}]),
    ok = gen_tcp:send(Socket, Lines),
    _ = gen_tcp:shutdown(Socket, write),
    Answer = gen_tcp:recv(Socket, 0),
    ok = gen_tcp:close(Socket),
    Answer.

collect_times() ->
    #{<<"entries">> := Entries} = watchlist:collect(),
    Times = [string:trim(Time) || #{<<"time">> := Time} <- Entries],
    [Time || Time <- Times, Time =/= <<>>].

exit_reason(Monitor) ->
    receive
        {'DOWN', Monitor, process, _, Reason} -> Reason
    end.

find_listed(Term) ->
    binary:match(term_to_binary(Term), ?LISTED).
