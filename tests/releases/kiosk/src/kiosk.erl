%% @doc The application, and what the tests call.
-module(kiosk).
-behaviour(application).
-behaviour(supervisor).

-export([start/2, stop/1, init/1]).
-export([add/1, rows/0, eval/1]).

-spec start(application:start_type(), []) -> {ok, pid()}.
start(_Type, []) ->
    ensure_exists(mnesia:change_table_copy_type(schema, node(), disc_copies)),
    ensure_exists(mnesia:create_table(row, [{disc_copies, [node()]}])),
    ok = mnesia:wait_for_tables([row], 30_000),
    {ok, _} = supervisor:start_link(?MODULE, []).

-spec stop(term()) -> ok.
stop(_State) ->
    ok.

-spec init([]) -> {ok, {supervisor:sup_flags(), []}}.
init([]) ->
    {ok, {#{}, []}}.

ensure_exists({atomic, ok}) -> ok;
ensure_exists({aborted, Reason}) when element(1, Reason) =:= already_exists -> ok.

%% @doc Returns once the row is on disk.
-spec add(binary()) -> ok.
add(Key) ->
    {atomic, ok} = mnesia:sync_transaction(fun() -> mnesia:write({row, Key, true}) end),
    ok = mnesia:sync_log().

-spec rows() -> [binary()].
rows() ->
    lists:sort(mnesia:dirty_all_keys(row)).

-spec eval(binary()) -> term().
eval(Text) ->
    {ok, Tokens, _} = erl_scan:string(binary_to_list(Text) ++ "."),
    {ok, Expressions} = erl_parse:parse_exprs(Tokens),
    {value, Value, _} = erl_eval:exprs(Expressions, erl_eval:new_bindings()),
    Value.
