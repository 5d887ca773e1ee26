%% What the callers of these tests call in a beam enclave.
-module(mirror).

-export([echo/1, secret/0, atoms/2, function/0]).

echo(Term) -> Term.

secret() -> 42.

atoms(Prefix, Count) ->
    [binary_to_atom(<<Prefix/binary, (integer_to_binary(N))/binary>>) || N <- lists:seq(1, Count)].

function() -> #{innocent => [fun erlang:halt/0]}.
