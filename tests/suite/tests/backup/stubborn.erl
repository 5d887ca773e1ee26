%% @doc An application that never ends.
-module(stubborn).
-behaviour(application).

-export([enter/0, start/2, stop/1]).

enter() ->
    Keys = [{mod, {?MODULE, []}}, {applications, [kernel, stdlib]}],
    ok = application:load({application, ?MODULE, Keys}),
    ok = application:start(?MODULE),
    true.

start(_Type, _Arguments) -> {ok, spawn_link(timer, sleep, [infinity])}.

stop(_State) -> timer:sleep(infinity).
