%% @doc Boots the shop, or fails or exits as the environment asks.
-module(shop_app).
-behaviour(application).

-export([start/2, stop/1]).
-export([exit_when_started/1]).

start(_Type, _Args) ->
    %% Before any failure: Mnesia can delete a table's file if it is stopped while loading it.
    open_tables(),
    %% With SHOP_BREAK_IF, it deploys well and breaks once that file exists.
    case filelib:is_file(os:getenv("SHOP_BREAK_IF", "")) orelse os:getenv("SHOP_BREAK") of
        false ->
            exit_after_boot(os:getenv("SHOP_EXIT")),
            shop_sup:start_link();
        _ ->
            {error, shop_break_is_set}
    end.

stop(_State) ->
    dets:close(shop_dets).

open_tables() ->
    ensure_exists(mnesia:change_table_copy_type(schema, node(), disc_copies)),
    ensure_exists(mnesia:create_table(item, [{disc_copies, [node()]}])),
    ok = mnesia:wait_for_tables([item], 30_000),
    {ok, shop_dets} = dets:open_file(shop_dets, [{file, "shop.dets"}]),
    ok.

ensure_exists({atomic, ok}) -> ok;
ensure_exists({aborted, Reason}) when element(1, Reason) =:= already_exists -> ok.

exit_after_boot(false) ->
    ok;
exit_after_boot(Status) ->
    _ = spawn(?MODULE, exit_when_started, [Status]),
    ok.

-spec exit_when_started(string()) -> no_return().
exit_when_started(Status) ->
    %% Blocks until the start that is under way has finished.
    {ok, _} = application:ensure_all_started(shop),
    io:format("shop: booted, exiting with status ~s~n", [Status]),
    halt(list_to_integer(Status)).
