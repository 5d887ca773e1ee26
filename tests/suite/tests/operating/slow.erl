%% An application that takes its time to stop, and then writes a file.
-module(slow).
-export([begin_with/1, start/2, stop/1, init/1]).

begin_with(Seconds) ->
    ok = application:load({application, slow, [{mod, {slow, Seconds}}]}),
    application:start(slow).

start(_, Seconds) ->
    {ok, Supervisor} = supervisor:start_link(slow, []),
    {ok, Supervisor, Seconds}.

init(_) -> {ok, {#{}, []}}.

stop(Seconds) ->
    timer:sleep(Seconds * 1000),
    file:write_file("last", integer_to_list(Seconds)).
