%% @doc Owns the listening socket and a fixed pool of readers, which bounds the connections served.
-module(watchlist_feed_sup).
-behaviour(supervisor).

-export([start_link/1]).
-export([init/1]).

-spec start_link(watchlist_app:config()) -> supervisor:startlink_ret().
start_link(Config) ->
    supervisor:start_link(?MODULE, Config).

-spec init(watchlist_app:config()) -> {ok, {supervisor:sup_flags(), [supervisor:child_spec()]}}.
init(#{address := Address, port := Port, max_connections := MaxConnections}) ->
    {ok, Listener} = watchlist_feed:listen(Address, Port),
    Readers = [
        #{id => {reader, N}, start => {watchlist_feed, start_link, [Listener]}}
     || N <- lists:seq(1, MaxConnections)
    ],
    {ok, {#{strategy => one_for_one}, Readers}}.
