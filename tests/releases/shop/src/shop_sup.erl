%% @doc Supervises the HTTPS server, when SHOP_PORT asks for one.
-module(shop_sup).
-behaviour(supervisor).

-export([start_link/0]).
-export([init/1]).

start_link() ->
    supervisor:start_link({local, ?MODULE}, ?MODULE, os:getenv("SHOP_PORT")).

init(false) ->
    {ok, {#{}, []}};
init(Port) ->
    Server = #{id => https, start => {shop_https_server, start_link, [list_to_integer(Port)]}},
    {ok, {#{}, [Server]}}.
