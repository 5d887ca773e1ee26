%% @doc Loads the C library from priv.
-module(shop_nif).

-export([add/2]).
-on_load(load/0).

add(_A, _B) ->
    erlang:nif_error(not_loaded).

load() ->
    erlang:load_nif(filename:join(code:priv_dir(shop), "shop_nif"), 0).
