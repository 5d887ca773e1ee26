%% @doc The top supervisor: the matcher, then the feed that depends on it.
-module(watchlist_sup).
-behaviour(supervisor).

-export([start_link/1]).
-export([init/1]).

-spec start_link(watchlist_app:config()) -> supervisor:startlink_ret().
start_link(Config) ->
    supervisor:start_link({local, ?MODULE}, ?MODULE, Config).

-spec init(watchlist_app:config()) -> {ok, {supervisor:sup_flags(), [supervisor:child_spec()]}}.
init(Config) ->
    Children = [
        #{id => matcher, start => {watchlist_matcher, start_link, [Config]}},
        #{id => feed, start => {watchlist_feed_sup, start_link, [Config]}, type => supervisor}
    ],
    {ok, {#{strategy => rest_for_one}, Children}}.
