%% Prints what a name resolves to, and whether a port there can be reached by that name.
-module(dial).
-export([main/1]).

main([Name, Port]) ->
    case inet:getaddr(Name, inet) of
        {ok, Address} ->
            {ok, _} = gen_tcp:connect(Name, list_to_integer(Port), []),
            io:format("connected to ~s~n", [inet:ntoa(Address)]);
        {error, Reason} ->
            io:format("~s~n", [Reason])
    end.
