%% @doc Reads the configuration and starts the supervision tree.
-module(watchlist_app).
-behaviour(application).

-export([start/2, stop/1]).
-export_type([config/0]).

-type config() :: #{
    address := inet:ip_address(),
    port := inet:port_number(),
    list_file := file:filename(),
    tick_ms := pos_integer(),
    batch_size := pos_integer(),
    max_backlog := pos_integer(),
    max_connections := pos_integer()
}.

-spec start(application:start_type(), term()) -> {ok, pid()} | {error, term()}.
start(_Type, _Args) ->
    Settings = maps:from_list(application:get_all_env(watchlist)),
    Parsed = inet:parse_strict_address(os:getenv("WATCHLIST_ADDRESS", "127.0.0.1")),
    case {Parsed, string:to_integer(os:getenv("WATCHLIST_PORT", ""))} of
        {{ok, Address}, {Port, ""}} when Port >= 0, Port =< 65535 ->
            watchlist_sup:start_link(Settings#{address => Address, port => Port});
        {{error, _}, _} ->
            {error, "WATCHLIST_ADDRESS is no IP address"};
        _ ->
            {error, "set WATCHLIST_PORT to the TCP port that events arrive on"}
    end.

-spec stop(term()) -> ok.
stop(_State) ->
    ok.
