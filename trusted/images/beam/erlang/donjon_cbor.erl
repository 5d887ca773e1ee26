%% Writes a term as a Donjon value.
-module(donjon_cbor).

-export([encode/1]).

-define(MAX_DEPTH, 100).
-define(ATOM, 39).
-define(TUPLE, 16#646a0001).
-define(TERM, 16#646a0002).

-spec encode(term()) -> iodata().
encode(Term) -> encode(Term, ?MAX_DEPTH).

-spec encode(term(), non_neg_integer()) -> iodata().
encode(false, _) ->
    <<16#f4>>;
encode(true, _) ->
    <<16#f5>>;
encode(null, _) ->
    <<16#f6>>;
encode(Atom, _) when is_atom(Atom) ->
    [head(6, ?ATOM), string(3, atom_to_binary(Atom))];
encode(Integer, _) when is_integer(Integer), Integer >= 0 ->
    integer(0, Integer);
encode(Integer, _) when is_integer(Integer) ->
    integer(1, -1 - Integer);
encode(Float, _) when is_float(Float) ->
    <<16#fb, Float/float>>;
encode(Binary, _) when is_binary(Binary) ->
    case unicode:characters_to_binary(Binary) of
        Binary -> string(3, Binary);
        _ -> string(2, Binary)
    end;
encode(List, Depth) when length(List) >= 0, Depth > 0 ->
    [head(4, length(List)) | [encode(Item, Depth - 1) || Item <- List]];
encode(Tuple, Depth) when is_tuple(Tuple), Depth > 0 ->
    [head(6, ?TUPLE), encode(tuple_to_list(Tuple), Depth)];
encode(Map, Depth) when is_map(Map), Depth > 0 ->
    Pairs = [[encode(K, Depth - 1), encode(V, Depth - 1)] || {K, V} <- maps:to_list(Map)],
    [head(5, map_size(Map)) | Pairs];
encode(Other, _) ->
    [head(6, ?TERM), string(2, term_to_binary(Other))].

-spec integer(0 | 1, non_neg_integer()) -> iodata().
integer(Sign, N) when N < 1 bsl 64 -> head(Sign, N);
integer(Sign, N) -> [head(6, 2 + Sign), string(2, binary:encode_unsigned(N))].

-spec string(2 | 3, binary()) -> iodata().
string(Major, Bytes) -> [head(Major, byte_size(Bytes)), Bytes].

-spec head(0..6, non_neg_integer()) -> binary().
head(Major, N) when N < 24 -> <<Major:3, N:5>>;
head(Major, N) when N < 1 bsl 32 -> <<Major:3, 26:5, N:32>>;
head(Major, N) -> <<Major:3, 27:5, N:64>>.
