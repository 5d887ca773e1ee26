%% @doc Synced writes in the working directory. Each gives the nanoseconds that it took.
-module(bench_disk).

-export([fill/1, overwrite/2, append/1, reopen/2]).

-define(BLOCK, 4096).
-define(MEGABYTE, (1 bsl 20)).

fill(Megabytes) ->
    Chunk = rand:bytes(?MEGABYTE),
    with_file("filled", [write], fun(File) ->
        bench_work:repeat(Megabytes, fun(_) -> ok = file:write(File, Chunk) end),
        ok = file:sync(File)
    end).

overwrite(Count, Megabytes) ->
    Block = rand:bytes(?BLOCK),
    with_file("filled", [read, write], fun(File) ->
        bench_work:repeat(Count, fun(_) -> write_anywhere(File, Block, Megabytes) end)
    end).

append(Count) ->
    Block = rand:bytes(?BLOCK),
    with_file("appended", [append], fun(File) ->
        bench_work:repeat(Count, fun(_) ->
            ok = file:write(File, Block),
            ok = file:sync(File)
        end)
    end).

%% @doc Opens and closes the file for each write, where a cost that grows with it could hide.
reopen(Count, Megabytes) ->
    Block = rand:bytes(?BLOCK),
    Write = fun(File) -> write_anywhere(File, Block, Megabytes) end,
    lists:sum([with_file("filled", [read, write], Write) || _ <- lists:seq(1, Count)]).

write_anywhere(File, Block, Megabytes) ->
    Index = rand:uniform(Megabytes * ?MEGABYTE div ?BLOCK) - 1,
    ok = file:pwrite(File, Index * ?BLOCK, Block),
    ok = file:sync(File).

with_file(Name, Modes, Use) ->
    bench_work:timed(fun() ->
        {ok, File} = file:open(Name, [raw, binary | Modes]),
        Use(File),
        ok = file:close(File)
    end).
