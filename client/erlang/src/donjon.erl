%% @doc Calls an enclave of any kind, and serves a workload inside a beam enclave.
%%
%% ```
%% {ok, Counter} = donjon:connect(counter),
%% {ok, 1} = donjon:call(Counter, increment, []).
%% '''
%%
%% Any number of processes may share a connection. It outlives restarts of its enclave, and closes
%% when no process holds it.
-module(donjon).

-export([connect/1, connect/2, call/3, call/4]).
-export([identity/0, evidence/1, store/2, fetch/1, delete/1, keys/0]).
-export([key_request/3, text/1]).

-export_type([enclave/0, name/0, options/0, reason/0, result/1, identity/0]).

-define(TIMEOUT, 30000).
-define(IS_TIMEOUT(T), (T =:= infinity orelse is_integer(T) andalso T >= 0 andalso T < 1 bsl 32)).
%% Where the beam image keeps its module.
-define(INSIDE, "/work/agent/donjon_enclave").

-opaque enclave() :: {donjon, donjon_nif:connection(), timeout()}.
-type name() :: atom() | unicode:chardata().
-type options() :: #{
    token => iodata(),
    token_file => file:name_all(),
    address => unicode:chardata(),
    policy_file => file:name_all(),
    trust_simulated => unicode:chardata(),
    timeout => timeout()
}.
-type kind() :: failed | refused | limit | interrupted | unavailable | bad_result | badarg.
-type reason() :: timeout | {kind(), Message :: binary()}.
%% After `timeout' or `interrupted' the call may or may not have run.
-type result(Value) :: {ok, Value} | {error, reason()}.
-type identity() :: #{
    name := binary() | null,
    owner := binary(),
    platform := process | vm | sgx,
    runtime := binary(),
    pinned := boolean()
}.

%% @equiv connect(Name, #{})
-spec connect(name()) -> result(enclave()).
connect(Name) -> connect(Name, #{}).

%% @doc Attests the enclave. Without a `token' or `token_file' from `donjon grant', it uses the one
%% that `donjon start' or `donjon connect' left in `DONJON_HOME'. `timeout', in milliseconds, is
%% for this and for each call; it is 30 seconds by default.
-spec connect(name(), options()) -> result(enclave()).
connect(Name, Options) when is_map(Options) ->
    try maps:fold(fun option/3, #{timeout => ?TIMEOUT}, Options) of
        #{timeout := Timeout} = Given ->
            Texts = [maps:get(Key, Given, nil) || Key <- [token, address, policy, trust_simulated]],
            case donjon_nif:connect(list_to_tuple([text(Name) | Texts]), Timeout) of
                {ok, Connection} -> {ok, {donjon, Connection, Timeout}};
                Error -> Error
            end
    catch
        throw:{Format, Arguments} -> {error, {badarg, text(io_lib:format(Format, Arguments))}}
    end.

-spec option(term(), term(), map()) -> map().
option(timeout, Timeout, Given) when ?IS_TIMEOUT(Timeout) -> Given#{timeout => Timeout};
option(token_file, File, Given) -> Given#{token => read(File)};
option(policy_file, File, Given) -> Given#{policy => read(File)};
option(Key, Text, Given) when Key =:= token; Key =:= address; Key =:= trust_simulated ->
    Given#{Key => text(Text)};
option(Key, _, _) ->
    throw({"the option ~tp is unknown, or its value is not valid", [Key]}).

-spec read(file:name_all()) -> binary().
read(File) ->
    case file:read_file(File) of
        {ok, Bytes} ->
            unicode:characters_to_binary(Bytes) =:= Bytes orelse
                throw({"~ts is not UTF-8 text", [File]}),
            Bytes;
        {error, Why} ->
            throw({"cannot read ~ts: ~ts", [File, file:format_error(Why)]})
    end.

%% @doc Calls a function of the enclave's workload: a name for `native' and `lua', and
%% `{Module, Function}' or ``'module:function' '' for `beam'.
-spec call(enclave(), name() | {name(), name()}, [term()]) -> result(term()).
call({donjon, _, Timeout} = Enclave, Function, Arguments) ->
    call(Enclave, Function, Arguments, Timeout).

%% @doc The same, with a timeout of its own. No late answer reaches the mailbox.
-spec call(enclave(), name() | {name(), name()}, [term()], timeout()) -> result(term()).
call({donjon, Connection, _}, Function, Arguments, Timeout) when
    is_list(Arguments), ?IS_TIMEOUT(Timeout)
->
    donjon_nif:request(Connection, function(Function), Arguments, Timeout).

-spec function(name() | {name(), name()}) -> binary().
function({Module, Function}) -> <<(text(Module))/binary, ":", (text(Function))/binary>>;
function(Name) -> text(Name).

%% @private
-spec key_request(enclave(), term(), Least :: timeout()) -> result(term()).
key_request({donjon, Connection, Timeout}, Request, Least) ->
    donjon_nif:request(Connection, key, Request, max(Timeout, Least)).

%% @private
-spec text(name()) -> binary().
text(Atom) when is_atom(Atom) ->
    atom_to_binary(Atom);
text(Characters) ->
    case unicode:characters_to_binary(Characters) of
        Text when is_binary(Text) -> Text;
        _ -> error(badarg)
    end.

%% @doc Inside a beam enclave: what its owner chose, and its measurement covers.
-spec identity() -> result(identity()).
identity() -> inside(identity, []).

%% @doc Inside: fresh evidence that this enclave stated `Data', such as a nonce and a public key.
%% It is the text of a file for `donjon verify'.
-spec evidence(iodata()) -> result(binary()).
evidence(Data) -> inside(evidence, [Data]).

%% @doc Inside: seals a term under a key, and returns once it is on the host's disk.
-spec store(atom() | binary(), term()) -> ok | {error, reason()}.
store(Key, Value) -> inside(store, [Key, Value]).

%% @doc Inside: the term that was stored under a key.
-spec fetch(atom() | binary()) -> {ok, term()} | {error, not_found | reason()}.
fetch(Key) -> inside(fetch, [Key]).

%% @doc Inside: removes a key, if it is there.
-spec delete(atom() | binary()) -> ok | {error, reason()}.
delete(Key) -> inside(delete, [Key]).

%% @doc Inside: all keys, in order.
-spec keys() -> result([binary()]).
keys() -> inside(keys, []).

%% The module is loaded here because a release loads nothing on demand, and its applications may
%% call this while they start.
-spec inside(atom(), [term()]) -> term().
inside(Function, Arguments) ->
    Module = donjon_enclave,
    _ = erlang:module_loaded(Module) orelse code:load_abs(?INSIDE),
    case erlang:module_loaded(Module) of
        true -> apply(Module, Function, Arguments);
        false -> {error, {unavailable, <<"this node does not run in an enclave">>}}
    end.
