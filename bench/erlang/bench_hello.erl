-module(bench_hello).

-export([main/1]).

main(_) ->
    io:put_chars("hello\n").
