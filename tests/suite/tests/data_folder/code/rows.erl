%% @doc Transactions that Mnesia acknowledges before they are on any disk.
-module(rows).

-export([open/0, add/1, count/0, write/1]).

open() ->
    _ = mnesia:create_schema([node()]),
    ok = mnesia:start(),
    _ = mnesia:create_table(row, [{disc_copies, [node()]}]),
    ok = mnesia:wait_for_tables([row], infinity),
    mnesia:sync_log() =:= ok.

add(Count) ->
    Add = fun() -> mnesia:write({row, rand:bytes(16), rand:bytes(20000)}) end,
    length([ok || _ <- lists:seq(1, Count), mnesia:transaction(Add) =:= {atomic, ok}]).

count() -> mnesia:table_info(row, size).

%% @doc Without a sync.
write(Size) ->
    case file:write_file("note", rand:bytes(Size), [append]) of
        ok -> true;
        {error, Reason} -> Reason
    end.
