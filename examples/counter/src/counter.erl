%% @doc Counts in the enclave `counter', both ways.
-module(counter).

-export([by_nif/0, by_node/1]).

%% @doc The fastest way: the NIF holds the session, in this VM.
-spec by_nif() -> integer().
by_nif() ->
    {ok, Counter} = donjon:connect(counter),
    {ok, _} = donjon:call(Counter, increment, []),
    {ok, Count} = donjon:call(Counter, return, []),
    Count.

%% @doc Through `donjon node', which alone holds the token. This needs no library.
-spec by_node(node()) -> integer().
by_node(Node) ->
    {any, Node} ! {call, self(), {increment}},
    receive
        {cnode, New} when is_integer(New) -> ok
    after 30000 -> error(no_answer)
    end,
    {ok, Count} = gen_server:call({donjon, Node}, {return, []}, 30000),
    Count.
