%% @doc The list on disk, one number to a line.
-module(watchlist_file).

-export([load/1, save/2]).

-type result() :: ok | {error, term()}.

%% @doc A file that was never written is an empty list.
-spec load(file:filename()) -> {ok, [watchlist_event:phone_number()]} | {error, term()}.
load(Path) ->
    case file:read_file(Path) of
        {ok, Text} -> {ok, binary:split(Text, <<"\n">>, [global, trim_all])};
        {error, enoent} -> {ok, []};
        {error, _} = Error -> Error
    end.

%% @doc A crash leaves the old list or the new one, and after `ok' the new one.
-spec save(file:filename(), [watchlist_event:phone_number()]) -> result().
save(Path, Numbers) ->
    Draft = Path ++ ".new",
    until_error([
        fun() -> file:write_file(Draft, [[Number, $\n] || Number <- Numbers], [raw]) end,
        fun() -> sync(Draft, [read, write]) end,
        fun() -> file:rename(Draft, Path) end,
        fun() -> sync(filename:dirname(Path), [read, directory]) end
    ]).

-spec sync(file:filename_all(), [file:mode() | directory]) -> result().
sync(Path, Modes) ->
    case file:open(Path, [raw | Modes]) of
        {ok, File} ->
            Result = file:sync(File),
            _ = file:close(File),
            Result;
        {error, _} = Error ->
            Error
    end.

-spec until_error([fun(() -> result())]) -> result().
until_error([]) ->
    ok;
until_error([Step | Steps]) ->
    case Step() of
        ok -> until_error(Steps);
        {error, _} = Error -> Error
    end.
