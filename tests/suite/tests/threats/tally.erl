-module(tally).
-export([main/1, add/2, echo/1]).

main(Arguments) ->
    io:format("~s ~s ~s", [Arguments, os:getenv("UNIT", "none"), io:get_line("")]),
    io:put_chars(standard_error, "counted\n").

add(A, B) -> A + B.

echo(Term) -> Term.
