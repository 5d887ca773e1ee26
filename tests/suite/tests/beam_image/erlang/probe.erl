%% Lets a test look around inside a node.
-module(probe).
-export([eval/1, echo/1, show/1, divide/2]).

eval(Text) ->
    {ok, Tokens, _} = erl_scan:string(unicode:characters_to_list(Text) ++ "."),
    {ok, Expressions} = erl_parse:parse_exprs(Tokens),
    {value, Value, _} = erl_eval:exprs(Expressions, []),
    Value.

echo(Value) -> Value.

%% As Erlang sees it, so that two mistakes in translation cannot cancel out.
show(Value) -> iolist_to_binary(io_lib:format("~w", [Value])).

divide(A, B) -> A div B.
