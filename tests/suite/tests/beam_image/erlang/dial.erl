%% Prints what a name resolves to, and whether a port there can be reached by that name.
-module(dial).
-export([main/1]).

main(["short", Name]) ->
    %% With a search domain, another name would be asked for, and perhaps of the world outside.
    inet_db:res_update_conf(),
    [] = lists:append(inet_db:get_searchlist()) -- ".",
    {ok, {hostent, _, _, inet, 4, [Address]}} = inet_res:gethostbyname(Name, inet),
    io:format("~s~n", [inet:ntoa(Address)]);
main([Name, Port]) ->
    case inet:getaddr(Name, inet) of
        {ok, Address} ->
            {ok, _} = gen_tcp:connect(Name, list_to_integer(Port), []),
            io:format("connected to ~s~n", [inet:ntoa(Address)]);
        {error, Reason} ->
            io:format("~s~n", [Reason])
    end.
