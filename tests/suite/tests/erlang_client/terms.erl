%% Seeded random terms, and what both ways of calling must do with them.
-module(terms).

-export([survive/2, crowd/1, until/1]).

%% A beam enclave takes only `data' from its callers; a native one takes `handles' too.
survive(Echo, Kinds) ->
    rand:seed(exsss, 6),
    Terms = edges() ++ [term(4, Kinds) || _ <- lists:seq(1, 400)],
    [{ok, Term} = Echo(Term) || Term <- Terms],
    %% OTP 25 holds the two zeros equal.
    {ok, Zero} = Echo(binary_to_float(<<"-0.0">>)),
    <<1:1, 0:63>> = <<Zero/float>>.

edges() ->
    Nest = fun(Wrap, Depth) -> lists:foldl(fun(_, T) -> Wrap(T) end, [], lists:seq(1, Depth)) end,
    Powers = [Sign * (1 bsl Bits) || Sign <- [1, -1], Bits <- [8, 31, 32, 63, 64, 72, 4000]],
    Wraps = [fun(T) -> [T] end, fun(T) -> {T} end],
    [Power + Off || Power <- Powers, Off <- [-1, 0, 1]] ++
        [Nest(Wrap, Depth) || Wrap <- Wraps, Depth <- [98, 99, 100, 101, 5000]] ++
        [0, 1.7976931348623157e308, 5.0e-324, [], {}, #{}, <<>>, <<1:1>>, "text", [1 | 2]] ++
        [lists:seq(1, 70000), list_to_tuple(lists:seq(1, 300)), rand:bytes(3000000), '', nil, null].

term(0, Kinds) ->
    leaf(Kinds);
term(Depth, Kinds) ->
    Some = fun() -> [term(Depth - 1, Kinds) || _ <- lists:seq(2, rand:uniform(6))] end,
    case rand:uniform(6) of
        1 -> Some();
        2 -> list_to_tuple(Some());
        3 -> maps:from_list([{Key, term(Depth - 1, Kinds)} || Key <- Some()]);
        4 -> [leaf(Kinds) | Some()] ++ term(Depth - 1, Kinds);
        _ -> leaf(Kinds)
    end.

leaf(Kinds) ->
    Bytes = rand:bytes(rand:uniform(40)),
    Bits = rand:uniform(bit_size(Bytes)),
    <<Bitstring:Bits/bits, _/bits>> = Bytes,
    <<Integer:Bits/signed>> = Bitstring,
    Data = [
        Bytes,
        Bitstring,
        Integer,
        binary_to_list(Bytes),
        unicode:characters_to_binary(Bytes, latin1),
        rand:normal() * math:pow(10, rand:uniform(60) - 30),
        one_of([true, false, null, nil, ok, undefined])
    ],
    Handles = [self(), make_ref(), hd(erlang:ports()), 'é', '字'],
    one_of(Data ++ [one_of(Handles) || Kinds =:= handles]).

one_of(Choices) -> lists:nth(rand:uniform(length(Choices)), Choices).

%% 10,000 processes call at once, and each must get its own answer.
crowd(Echo) ->
    Call = fun(N) -> receive go -> exit({got, Echo({ok, N})}) end end,
    Callers = [{N, spawn_monitor(fun() -> Call(N) end)} || N <- lists:seq(1, 10000)],
    [Pid ! go || {_, {Pid, _}} <- Callers],
    Ends = maps:from_list([receive {'DOWN', Ref, _, _, End} -> {Ref, End} end || _ <- Callers]),
    [{got, {ok, {ok, N}}} = map_get(Ref, Ends) || {N, {_, Ref}} <- Callers].

%% The limit is only there to end a test that has failed.
until(Condition) -> until(Condition, 6000).

until(Condition, Tries) when Tries > 0 ->
    Condition() orelse begin timer:sleep(20), until(Condition, Tries - 1) end.
