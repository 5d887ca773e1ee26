%% The test puts its marker in place of the word in capitals.
-module(confidant).
-export([tell/1]).

tell(Argument) ->
    Secrets = [<<"MARKER-code">>, Argument, list_to_binary(os:getenv("SECRET"))],
    persistent_term:put(?MODULE, Secrets),
    ok = file:write_file("kept", Secrets),
    ok = file:write_file("/tmp/scratch", Secrets),
    io:format("~s~n", [Secrets]),
    Secrets.
