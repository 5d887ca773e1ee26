-module(greedy).
-export([main/1, hold/1, spin/0, sh/1]).

main(["spin"]) -> spin();
main([Megabytes]) -> io:format("~b~n", [hold(list_to_integer(Megabytes))]).

hold(Megabytes) ->
    Kilobyte = binary:copy(<<1>>, 1024),
    Held = [binary:copy(Kilobyte, 1024) || _ <- lists:seq(1, Megabytes)],
    iolist_size(Held) bsr 20.

spin() -> spin().

sh(Line) -> list_to_binary(os:cmd(binary_to_list(Line))).
