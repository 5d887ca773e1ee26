%% A command-line program, whose first argument says what to do.
-module(tool).
-export([main/1]).

main(["runtime"]) ->
    io:format("~s ~s~n", [erlang:system_info(otp_release), erlang:system_info(emu_flavor)]);
main(["arguments" | Arguments]) ->
    io:format("~w~n", [Arguments]);
main(["exit", Status]) ->
    io:format("to output~n"),
    io:format(standard_error, "to errors~n", []),
    halt(list_to_integer(Status));
main(["copy"]) ->
    ok = io:setopts(standard_io, [binary, {encoding, latin1}]),
    copy();
main(["given", Variable, File]) ->
    {ok, Contents} = file:read_file(File),
    io:format("~s ~s~n", [os:getenv(Variable, "unset"), Contents]);
main(["raise"]) ->
    error(out_of_cheese);
main(["wait"]) ->
    io:format("waiting~n"),
    timer:sleep(infinity).

copy() ->
    case file:read(standard_io, 65536) of
        {ok, Bytes} ->
            ok = file:write(standard_io, Bytes),
            copy();
        eof ->
            ok
    end.
