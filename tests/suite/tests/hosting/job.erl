-module(job).
-export([main/1, echo/1, jot/1, recall/0, hoard/1]).

main(["wait"]) ->
    io:format("waiting~n"),
    timer:sleep(infinity);
main([Word]) ->
    io:format("~s~n", [Word]).

echo(Value) -> Value.

%% Not synced.
jot(Text) -> file:write_file("note", Text).

recall() ->
    case file:read_file("note") of
        {ok, Text} -> Text;
        {error, Reason} -> Reason
    end.

hoard(Megabytes) ->
    {ok, File} = file:open("hoard", [write, raw]),
    Result = case file:write(File, rand:bytes(Megabytes bsl 20)) of
        ok -> file:sync(File);
        Error -> Error
    end,
    _ = file:close(File),
    Result.
