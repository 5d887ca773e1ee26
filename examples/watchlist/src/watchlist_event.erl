%% @doc One call record: parsed from the host's line, and rendered at a fixed width.
-module(watchlist_event).

-export([parse/1, is_phone_number/1, to_fixed_width/1]).
-export_type([event/0, phone_number/0]).

%% E.164: a plus sign and at most 15 digits.
-define(NUMBER_WIDTH, 16).
-define(TIME_WIDTH, 10).

-type phone_number() :: binary().
-type event() :: #{caller := phone_number(), callee := phone_number(), time := binary()}.

%% @doc Parses `CALLER,CALLEE,UNIX-SECONDS' and its line ending.
-spec parse(binary()) -> {ok, event()} | malformed.
parse(Line) ->
    case binary:split(Line, [<<",">>, <<"\r\n">>, <<"\n">>], [global]) of
        [Caller, Callee, Time, <<>>] ->
            Numbers = is_phone_number(Caller) andalso is_phone_number(Callee),
            case Numbers andalso is_digits(Time, ?TIME_WIDTH) of
                true -> {ok, #{caller => Caller, callee => Callee, time => Time}};
                false -> malformed
            end;
        _ ->
            malformed
    end.

-spec is_phone_number(term()) -> boolean().
is_phone_number(<<"+", Digits/binary>>) -> is_digits(Digits, ?NUMBER_WIDTH - 1);
is_phone_number(_) -> false.

%% @doc Every result has the same keys, and values of the same lengths. A filler is all spaces.
-spec to_fixed_width(event() | filler) -> #{binary() => binary()}.
to_fixed_width(filler) ->
    to_fixed_width(#{caller => <<>>, callee => <<>>, time => <<>>});
to_fixed_width(#{caller := Caller, callee := Callee, time := Time}) ->
    #{
        <<"caller">> => pad(Caller, ?NUMBER_WIDTH),
        <<"callee">> => pad(Callee, ?NUMBER_WIDTH),
        <<"time">> => pad(Time, ?TIME_WIDTH)
    }.

-spec is_digits(binary(), pos_integer()) -> boolean().
is_digits(Text, MaxLength) ->
    byte_size(Text) > 0 andalso byte_size(Text) =< MaxLength andalso
        lists:all(fun(Char) -> Char >= $0 andalso Char =< $9 end, binary_to_list(Text)).

-spec pad(binary(), pos_integer()) -> binary().
pad(Text, Width) ->
    <<Text/binary, (binary:copy(<<" ">>, Width - byte_size(Text)))/binary>>.
