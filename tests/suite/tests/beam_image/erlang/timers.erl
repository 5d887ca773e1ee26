%% Never ends if any scheduler misses a timer or a wake-up.
%%
%% There is no watchdog in here: its own timer could hang, or wake a scheduler that had overslept.
-module(timers).
-export([main/1]).

main([]) ->
    Schedulers = lists:seq(1, erlang:system_info(schedulers_online)),
    {Before, _} = statistics(runtime),
    %% One at a time, so that nothing but the timer can end the scheduler's sleep.
    [await(on(Id, fun() -> sleep([1, 5, 30]) end)) || _ <- [1, 2, 3], Id <- Schedulers],
    Crowd = [on(Id, fun() -> sleep([N rem 7 || N <- lists:seq(First, First + 30)]) end)
             || Id <- Schedulers, First <- lists:seq(1, 100)],
    lists:foreach(fun await/1, Crowd),
    [await(on(From, fun() -> wake(To) end)) || From <- Schedulers, To <- Schedulers],
    [await(on(Id, fun wake_from_dirty_schedulers/0)) || Id <- Schedulers],
    work_until_runtime_passes(Before),
    io:format("~b schedulers~n", [length(Schedulers)]).

on(Scheduler, Work) ->
    Bound = fun() ->
        Work(),
        Scheduler = erlang:system_info(scheduler_id)
    end,
    spawn_opt(Bound, [monitor, {scheduler, Scheduler}]).

await({Pid, Monitor}) ->
    receive
        {'DOWN', Monitor, process, Pid, Reason} -> normal = Reason
    end.

sleep(Times) ->
    [begin
         timer:sleep(Time),
         Timer = erlang:start_timer(Time, self(), ring),
         receive {timeout, Timer, ring} -> ok end
     end || Time <- Times].

%% The pauses let the other scheduler stop spinning and go to sleep.
wake(Scheduler) ->
    [begin
         await(on(Scheduler, fun() -> ok end)),
         timer:sleep(N rem 2)
     end || N <- lists:seq(1, 20)].

wake_from_dirty_schedulers() ->
    [{ok, _} = file:read_file_info("/tmp") || _ <- lists:seq(1, 100)].

work_until_runtime_passes(Before) ->
    case statistics(runtime) of
        {Now, _} when Now > Before -> ok;
        {Before, _} -> work_until_runtime_passes(Before)
    end.
