%% @doc The list on disk: its version, and then one number to a line.
-module(watchlist_file).

-export([load/1, save/2]).
-export_type([edition/0]).

%% Of two editions, the greater is the newer.
-type edition() :: {Version :: integer(), [watchlist_event:phone_number()]}.
-type result() :: ok | {error, term()}.

%% @doc A file that was never written is an empty list.
-spec load(file:filename()) -> {ok, edition()} | {error, term()}.
load(Path) ->
    case file:read_file(Path) of
        {ok, Text} ->
            [Version | Numbers] = binary:split(Text, <<"\n">>, [global, trim_all]),
            {ok, {binary_to_integer(Version), Numbers}};
        {error, enoent} ->
            {ok, {0, []}};
        {error, _} = Error ->
            Error
    end.

%% @doc A crash leaves the old list or the new one, and after `ok' the new one.
-spec save(file:filename(), edition()) -> result().
save(Path, {Version, Numbers}) ->
    Lines = [[Line, $\n] || Line <- [integer_to_binary(Version) | Numbers]],
    Draft = Path ++ ".new",
    until_error([
        fun() -> file:write_file(Draft, Lines, [raw]) end,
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
