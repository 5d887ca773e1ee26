%% @doc What the list's owner calls. Arguments and results have the shapes that JSON has.
-module(watchlist).

-export([set/1, stats/0, collect/0]).

%% @doc Replaces the list, and returns how many distinct numbers it holds once it is on disk.
-spec set([watchlist_event:phone_number()]) -> non_neg_integer().
set(Numbers) ->
    case is_list(Numbers) andalso lists:all(fun watchlist_event:is_phone_number/1, Numbers) of
        true -> replace(Numbers);
        false -> error(expected_a_list_of_phone_numbers)
    end.

%% @doc Counts listed numbers, events and malformed lines. Matches are left out, since the length
%% of the reply would hint at them.
-spec stats() -> #{binary() => non_neg_integer()}.
stats() ->
    watchlist_matcher:stats().

%% @doc Waits for the next tick and returns its batch.
-spec collect() -> watchlist_outbox:batch().
collect() ->
    watchlist_matcher:collect().

-spec replace([watchlist_event:phone_number()]) -> non_neg_integer().
replace(Numbers) ->
    case watchlist_matcher:replace(Numbers) of
        {ok, Count} -> Count;
        {error, Reason} -> error({cannot_save_list, Reason})
    end.
