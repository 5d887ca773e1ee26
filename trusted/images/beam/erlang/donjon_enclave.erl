%% What a workload can ask of its enclave. The application `donjon' has the same functions.
-module(donjon_enclave).

-export([identity/0, evidence/1, store/2, fetch/1, delete/1, keys/0]).
%% For the image's other modules. They are here because the image is one NIF library, and a library
%% serves only one module.
-export([attach/0, respond/3, respond_large/3]).
-export([attach_cluster/0, dial/1, hear_of/1, hang_up/1, release/1, seal/2, open/3]).

-on_load(load/0).
-nifs([attach_cluster/0, dial/1, hear_of/1, hang_up/1, release/1, seal/2, open/3]).
-nifs([attach/0, respond/3, respond_large/3, serve/3]).

-define(IMAGE, "/lib/libdonjon_image").
-define(MAX_STATEMENT, 65536).

-type key() :: atom() | binary().
-type failure() :: {error, {failed | limit, binary()}}.

-spec identity() -> {ok, #{atom() => term()}}.
identity() -> ask(<<"identity">>, <<>>, <<>>).

%% The text of a file for `donjon verify'.
-spec evidence(iodata()) -> {ok, binary()} | failure().
evidence(Data) ->
    Statement = iolist_to_binary(Data),
    case byte_size(Statement) =< ?MAX_STATEMENT andalso ask(<<"evidence">>, <<>>, Statement) of
        {ok, Evidence} ->
            Layout =
                "{\"donjon\": \"statement\", \"version\": 1, "
                "\"statement\": \"~s\", \"evidence\": \"~s\"}~n",
            Fields = [base64:encode(Statement), base64:encode(Evidence)],
            {ok, iolist_to_binary(io_lib:format(Layout, Fields))};
        false ->
            {error, {limit, <<"a statement may have 64K; state a hash instead">>}};
        Error ->
            Error
    end.

-spec store(key(), term()) -> ok | failure().
store(Key, Value) -> ask(<<"store">>, name(Key), term_to_binary(Value)).

-spec fetch(key()) -> {ok, term()} | {error, not_found} | failure().
fetch(Key) ->
    case ask(<<"fetch">>, name(Key), <<>>) of
        {ok, null} -> {error, not_found};
        {ok, Encoded} -> {ok, binary_to_term(Encoded)};
        Error -> Error
    end.

-spec delete(key()) -> ok | failure().
delete(Key) -> ask(<<"delete">>, name(Key), <<>>).

-spec keys() -> {ok, [binary()]} | failure().
keys() -> ask(<<"keys">>, <<>>, <<>>).

%% A key is an atom or a binary, since the encoding of other terms may change with the OTP release.
-spec name(key()) -> binary().
name(Key) when is_atom(Key) -> atom_to_binary(Key);
name(Key) when is_binary(Key) -> Key.

-spec ask(binary(), binary(), binary()) -> term().
ask(Operation, Key, Data) -> binary_to_term(serve(Operation, Key, Data)).

-spec load() -> ok | {error, {atom(), string()}}.
load() -> erlang:load_nif(?IMAGE, 0).

-spec serve(binary(), binary(), binary()) -> binary().
serve(_Operation, _Key, _Data) -> erlang:nif_error(not_loaded).

-spec attach() -> ok.
attach() -> erlang:nif_error(not_loaded).

-spec respond(non_neg_integer(), 0..3, binary()) -> ok.
respond(_Id, _Outcome, _Body) -> erlang:nif_error(not_loaded).

-spec respond_large(non_neg_integer(), 0..3, binary()) -> ok.
respond_large(_Id, _Outcome, _Body) -> erlang:nif_error(not_loaded).

-spec attach_cluster() -> ok.
attach_cluster() -> erlang:nif_error(not_loaded).

-spec dial(binary()) -> ok.
dial(_Node) -> erlang:nif_error(not_loaded).

-spec hear_of(binary()) -> ok.
hear_of(_Roster) -> erlang:nif_error(not_loaded).

-spec hang_up(non_neg_integer()) -> ok.
hang_up(_Link) -> erlang:nif_error(not_loaded).

-spec release(non_neg_integer()) -> ok.
release(_Link) -> erlang:nif_error(not_loaded).

-spec seal(non_neg_integer(), iolist()) -> binary() | closed.
seal(_Link, _Plain) -> erlang:nif_error(not_loaded).

-spec open(non_neg_integer(), binary(), binary()) -> binary() | closed.
open(_Link, _Earlier, _Sealed) -> erlang:nif_error(not_loaded).
