%% @doc A bounded queue of matches, emptied in batches that all encode to the same length.
-module(watchlist_outbox).

-export([new/2, add/2, take_batch/1, forget/2]).
-export_type([outbox/0, batch/0]).

-define(MAX_REPORTED_LOSS, 9_999_999_999).

-record(outbox, {
    batch_size :: pos_integer(),
    room :: non_neg_integer(),
    matches = queue:new() :: queue:queue(watchlist_event:event()),
    lost = 0 :: non_neg_integer()
}).

-opaque outbox() :: #outbox{}.

%% `entries' holds the oldest matches, then fillers. `lost' counts the matches that found the queue
%% full since the last batch; it is text, because an integer's encoding grows with its value.
-type batch() :: #{binary() => [#{binary() => binary()}] | binary()}.

-spec new(BatchSize :: pos_integer(), Capacity :: pos_integer()) -> outbox().
new(BatchSize, Capacity) ->
    #outbox{batch_size = BatchSize, room = Capacity}.

-spec add(watchlist_event:event(), outbox()) -> outbox().
add(_Match, #outbox{room = 0, lost = Lost} = Outbox) ->
    Outbox#outbox{lost = min(Lost + 1, ?MAX_REPORTED_LOSS)};
add(Match, #outbox{room = Room, matches = Matches} = Outbox) ->
    Outbox#outbox{room = Room - 1, matches = queue:in(Match, Matches)}.

-spec take_batch(outbox()) -> {batch(), outbox()}.
take_batch(#outbox{batch_size = Size, lost = Lost} = Outbox) ->
    {Entries, Rest} = lists:mapfoldl(fun(_, Acc) -> take(Acc) end, Outbox, lists:seq(1, Size)),
    Batch = #{
        <<"entries">> => [watchlist_event:to_fixed_width(Entry) || Entry <- Entries],
        <<"lost">> => iolist_to_binary(io_lib:format("~10..0B", [Lost]))
    },
    {Batch, Rest#outbox{lost = 0}}.

%% @doc Drops the matches that have left in another outbox's batch.
-spec forget(batch(), outbox()) -> outbox().
forget(#{<<"entries">> := Entries}, #outbox{room = Room, matches = Matches} = Outbox) ->
    Drop = fun(Entry, Queue) ->
        queue:delete_with(fun(Match) -> watchlist_event:to_fixed_width(Match) =:= Entry end, Queue)
    end,
    Rest = lists:foldl(Drop, Matches, Entries),
    Outbox#outbox{room = Room + queue:len(Matches) - queue:len(Rest), matches = Rest}.

-spec take(outbox()) -> {watchlist_event:event() | filler, outbox()}.
take(#outbox{room = Room, matches = Matches} = Outbox) ->
    case queue:out(Matches) of
        {{value, Match}, Rest} -> {Match, Outbox#outbox{room = Room + 1, matches = Rest}};
        {empty, _} -> {filler, Outbox}
    end.
