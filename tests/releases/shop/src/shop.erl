%% @doc What the tests call. Arguments and results have the shapes that JSON has.
-module(shop).

-compile({no_auto_import, [get/1, put/2]}).

-export([config/0, priv/0, nif_add/2, sha256/1, log/1, process_limit/0, node_name/0, otp/0]).
-export([put/2, get/1, keys/0, dets_put/2, dets_get/1, fetch/3]).

-include_lib("kernel/include/logger.hrl").

%% @doc The application's environment from sys.config, and `region' from vm.args.
config() ->
    Region = {region, unicode:characters_to_binary(os:getenv("SHOP_REGION", ""))},
    Settings = [Region | application:get_all_env(shop)],
    maps:from_list([{atom_to_binary(Key), Value} || {Key, Value} <- Settings]).

priv() ->
    {ok, Text} = file:read_file(filename:join(code:priv_dir(shop), "motd.txt")),
    string:trim(Text).

nif_add(A, B) ->
    shop_nif:add(A, B).

sha256(Data) ->
    string:lowercase(binary:encode_hex(crypto:hash(sha256, Data))).

%% @doc Returns once the handler has written the line.
log(Text) ->
    ?LOG_NOTICE("shop: ~ts", [Text]),
    ok = logger_std_h:filesync(default),
    true.

process_limit() ->
    erlang:system_info(process_limit).

node_name() ->
    atom_to_binary(node()).

otp() ->
    list_to_integer(erlang:system_info(otp_release)).

%% @doc Returns once the write is on disk.
put(Key, Value) ->
    {atomic, ok} = mnesia:sync_transaction(fun() -> mnesia:write({item, Key, Value}) end),
    ok = mnesia:sync_log(),
    true.

get(Key) ->
    case mnesia:dirty_read(item, Key) of
        [{item, _, Value}] -> Value;
        [] -> null
    end.

keys() ->
    lists:sort(mnesia:dirty_all_keys(item)).

%% @doc Returns once the write is on disk.
dets_put(Key, Value) ->
    ok = dets:insert(shop_dets, {Key, Value}),
    ok = dets:sync(shop_dets),
    true.

dets_get(Key) ->
    case dets:lookup(shop_dets, Key) of
        [{_, Value}] -> Value;
        [] -> null
    end.

%% @doc The body of `GET /', from a server whose certificate chains to CaFile and names Host.
fetch(Host, Port, CaFile) ->
    shop_https_client:get_body(binary_to_list(Host), Port, binary_to_list(CaFile)).
