%% @doc Serves calls on a BEAM outside. A line `MODULE FUNCTION INTEGER...' is answered with
%% `= INTEGER', and the node ends with its input.
-module(bench_peer).

-export([serve/0]).

serve() ->
    case io:get_line("") of
        eof ->
            halt();
        Line ->
            [Module, Function | Words] = string:lexemes(Line, " \n"),
            Arguments = [list_to_integer(Word) || Word <- Words],
            Result = apply(list_to_atom(Module), list_to_atom(Function), Arguments),
            io:format("= ~b~n", [Result]),
            serve()
    end.
