%% @doc Keeps values in the shop release's Mnesia table, or in files.
-module(soak).

-export([version/0, echo/1, fail/0, linger/0, keep/2, forget/1, recall/1]).

-spec version() -> integer().
version() -> ?VERSION.

-spec echo(term()) -> term().
echo(Term) -> Term.

-spec fail() -> no_return().
fail() -> error(asked_to_fail).

-spec linger() -> null.
linger() ->
    timer:sleep(20),
    null.

-spec keep(binary(), binary() | null) -> true.
keep(<<"stored", _/binary>> = Name, Text) ->
    shop:put(Name, Text);
keep(Name, Text) ->
    io:format("~s: ~.8000s~n", [Name, Text]),
    ok = file:write_file("new", Text),
    ok = file:rename("new", Name),
    sync().

-spec forget(binary()) -> true.
forget(<<"stored", _/binary>> = Name) ->
    shop:put(Name, null);
forget(Name) ->
    _ = file:delete(Name),
    sync().

-spec recall(binary()) -> binary() | null.
recall(<<"stored", _/binary>> = Name) ->
    shop:get(Name);
recall(Name) ->
    case file:read_file(Name) of
        {ok, Text} -> Text;
        {error, enoent} -> null
    end.

-spec sync() -> true.
sync() ->
    ok = file:write_file("synced", <<"yes">>, [sync]),
    true.
