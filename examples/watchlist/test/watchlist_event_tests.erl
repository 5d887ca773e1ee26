-module(watchlist_event_tests).

-include_lib("eunit/include/eunit.hrl").

either_line_ending_is_accepted_test() ->
    Expected = {ok, #{caller => <<"+1">>, callee => <<"+22">>, time => <<"333">>}},
    ?assertEqual(Expected, watchlist_event:parse(<<"+1,+22,333\n">>)),
    ?assertEqual(Expected, watchlist_event:parse(<<"+1,+22,333\r\n">>)).

malformed_lines_test_() ->
    [
        ?_assertEqual(malformed, watchlist_event:parse(Line))
     || Line <- [
            <<"\n">>,
            <<"+1,+2\n">>,
            <<"+1,+2,3,4\n">>,
            <<"1,+2,3\n">>,
            <<"+1,+,3\n">>,
            <<"+1,+2,\n">>,
            <<"+1,+2\",3\n">>,
            <<"+1,+2,", 255, "\n">>,
            <<"+1234567890123456,+2,3\n">>,
            <<"+1,+2,12345678901\n">>
        ]
    ].
