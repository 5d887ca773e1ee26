-module(watchlist_outbox_tests).

-include_lib("eunit/include/eunit.hrl").

every_batch_has_the_same_encoded_length_test() ->
    Shortest = event(<<"+1">>, <<"1">>),
    Longest = event(<<"+123456789012345">>, <<"1234567890">>),
    Lengths = [
        byte_size(term_to_binary(element(1, watchlist_outbox:take_batch(outbox(Matches)))))
     || Matches <- [[], [Shortest], [Longest, Shortest], lists:duplicate(1000, Longest)]
    ],
    ?assertMatch([_], lists:usort(Lengths)).

what_left_elsewhere_is_forgotten_and_makes_room_test() ->
    [One, Two, Three, Four] = [event(<<"+1">>, integer_to_binary(Time)) || Time <- lists:seq(1, 4)],
    {Elsewhere, _} = watchlist_outbox:take_batch(outbox([One, Three])),
    Rest = watchlist_outbox:forget(Elsewhere, outbox([One, Two, Three])),
    {Batch, _} = watchlist_outbox:take_batch(watchlist_outbox:add(Four, Rest)),
    ?assertEqual({[<<"2">>, <<"4">>], 0}, summary(Batch)).

matches_leave_in_order_and_overflow_is_reported_once_test() ->
    Full = outbox([event(<<"+1">>, integer_to_binary(Time)) || Time <- lists:seq(1, 5)]),
    {First, Rest} = watchlist_outbox:take_batch(Full),
    ?assertEqual({[<<"1">>, <<"2">>], 2}, summary(First)),
    Refilled = watchlist_outbox:add(event(<<"+1">>, <<"6">>), Rest),
    {Second, Empty} = watchlist_outbox:take_batch(Refilled),
    ?assertEqual({[<<"3">>, <<"6">>], 0}, summary(Second)),
    {Third, _} = watchlist_outbox:take_batch(Empty),
    ?assertEqual({[<<>>, <<>>], 0}, summary(Third)).

outbox(Matches) ->
    lists:foldl(fun watchlist_outbox:add/2, watchlist_outbox:new(2, 3), Matches).

event(Number, Time) ->
    #{caller => Number, callee => Number, time => Time}.

summary(#{<<"entries">> := Entries, <<"lost">> := Lost}) ->
    {[string:trim(Time) || #{<<"time">> := Time} <- Entries], binary_to_integer(Lost)}.
