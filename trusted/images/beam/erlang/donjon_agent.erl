%% Carries calls between the enclave's core and the node. Each call gets a process of its own.
-module(donjon_agent).

-export([start/0]).

-import(donjon_enclave, [attach/0, respond/3, respond_large/3]).

-define(ENCLAVE, "/work/agent/donjon_enclave").
-define(RETURNED, 0).
-define(FAILED, 1).
-define(TIMED_OUT, 2).
-define(REFUSED, 3).
%% Larger results are encrypted on a dirty scheduler.
-define(LARGE, 65536).
%% The applications of OTP, Elixir and Donjon, of which a release may hold copies.
-define(RUNTIME,
    "asn1 common_test compiler crypto debugger dialyzer diameter edoc eldap erl_docgen "
    "erl_interface erts et eunit ftp inets jinterface kernel megaco mnesia observer odbc os_mon "
    "parsetools public_key reltool runtime_tools sasl snmp ssh ssl stdlib syntax_tools tftp tools "
    "wx xmerl eex elixir ex_unit iex logger mix donjon"
).

-type id() :: non_neg_integer().
-type workers() :: #{pid() => {id(), reference() | none}}.

%% Runs once the boot script has finished.
-spec start() -> ok.
start() ->
    %% If a permanent application has failed to start, the node is going down, and this call fails.
    _ = application:which_applications(infinity),
    %% Distribution is remote code execution. So a node takes no peers, unless a cluster or a
    %% private loopback confines them.
    IsConfined = is_pid(whereis(donjon_cluster)) orelse erlang:module_loaded(donjon_loopback),
    _ = is_alive() andalso not IsConfined andalso net_kernel:allow([node()]),
    %% A release loads nothing on demand, but one of its applications may have loaded the module.
    _ = erlang:module_loaded(donjon_enclave) orelse code:load_abs(?ENCLAVE),
    _ = spawn_opt(fun init/0, [{priority, high}, {message_queue_data, off_heap}]),
    ok.

-spec init() -> no_return().
init() ->
    _ = is_pid(whereis(user)) andalso group_leader(whereis(user), self()),
    ok = attach(),
    loop(#{}).

-spec loop(workers()) -> no_return().
loop(Workers) ->
    receive
        stop ->
            ok = init:stop(),
            loop(Workers);
        {call, Id, Function, Arguments, MayRunCode, OwnCodeOnly, Timeout} ->
            Work = fun() -> work(Id, Function, Arguments, MayRunCode, OwnCodeOnly) end,
            {Pid, _} = spawn_monitor(Work),
            loop(Workers#{Pid => {Id, start_timer(Timeout, Pid)}});
        {timeout, _, Pid} when is_map_key(Pid, Workers) ->
            {{Id, _}, Others} = maps:take(Pid, Workers),
            exit(Pid, kill),
            ok = respond(Id, ?TIMED_OUT, <<>>),
            loop(Others);
        {'DOWN', _, process, Pid, Reason} when is_map_key(Pid, Workers) ->
            {{Id, Timer}, Others} = maps:take(Pid, Workers),
            _ = Timer =/= none andalso erlang:cancel_timer(Timer, [{async, true}, {info, false}]),
            %% If the process has answered already, this answer is ignored.
            Why = atom_to_binary(tag(Reason)),
            ok = respond(Id, ?FAILED, <<"the call's process exited: ", Why/binary>>),
            loop(Others);
        _ ->
            loop(Workers)
    end.

-spec start_timer(timeout(), pid()) -> reference() | none.
start_timer(infinity, _) -> none;
start_timer(Timeout, Pid) -> erlang:start_timer(Timeout, self(), Pid).

-spec work(id(), binary(), binary(), boolean(), boolean()) -> ok.
work(Id, Name, Encoded, MayRunCode, OwnCodeOnly) ->
    try
        {Module, Function} = resolve(Name, MayRunCode),
        not OwnCodeOnly orelse is_own(Module) orelse throw({?MODULE, not_own, Module}),
        Arguments = arguments(Encoded, MayRunCode),
        erlang:function_exported(Module, Function, length(Arguments)) orelse
            fail("~ts/~b is not an exported function", [Name, length(Arguments)]),
        iolist_to_binary(donjon_cbor:encode(apply(Module, Function, Arguments)))
    of
        Result when byte_size(Result) > ?LARGE -> respond_large(Id, ?RETURNED, Result);
        Result -> respond(Id, ?RETURNED, Result)
    catch
        throw:{donjon, Message} ->
            respond(Id, ?FAILED, Message);
        throw:{?MODULE, not_own, Other} ->
            Why = "no grant covers call:~ts: * stands for the workload's own modules, so name ~ts",
            respond(Id, ?REFUSED, text(Why, [Name, Other]));
        Class:Reason:Stack ->
            respond(Id, ?FAILED, exception(Name, Class, Reason, Stack, MayRunCode))
    end.

%% Only the owner may make atoms, which are never freed.
-spec resolve(binary(), boolean()) -> {module(), atom()}.
resolve(Name, MayRunCode) ->
    case binary:split(Name, <<":">>) of
        [Module, Function] when byte_size(Module) < 256, byte_size(Function) < 256 ->
            try
                Loaded = load(Module, MayRunCode),
                {Loaded, binary_to_existing_atom(Function)}
            catch
                error:badarg ->
                    Advice = ["; leave out the arity" || binary:match(Function, <<"/">>) /= nomatch],
                    fail("~ts is not an exported function~ts", [Name, Advice])
            end;
        _ ->
            fail("name the function as MODULE:FUNCTION", [])
    end.

-spec load(binary(), boolean()) -> module().
load(Name, MayRunCode) ->
    Module =
        try
            binary_to_existing_atom(Name)
        catch
            error:badarg ->
                File = unicode:characters_to_list([Name, ".beam"]),
                MayRunCode orelse code:where_is_file(File) =/= non_existing orelse error(badarg),
                binary_to_atom(Name)
        end,
    case code:ensure_loaded(Module) of
        {module, Module} -> Module;
        {error, _} -> fail("there is no module ~ts; deploy it first", [Name])
    end.

%% Whether a module was deployed, or is in an application that the workload has brought. A yes is
%% cached, since asking the code server would be the slowest part of a call.
-spec is_own(module()) -> boolean().
is_own(Module) ->
    persistent_term:get({?MODULE, Module}, false) orelse
        (is_own_file(code:which(Module)) andalso persistent_term:put({?MODULE, Module}, true) =:= ok).

-spec is_own_file(file:filename() | atom()) -> boolean().
is_own_file(File) when is_list(File) ->
    Path = filename:split(File),
    case {Path, lists:reverse(Path)} of
        {["/", "otp" | _], _} ->
            false;
        {["/", "work", _, "code", _], _} ->
            true;
        {_, [_, "ebin", Folder | _]} ->
            not lists:member(hd(string:split(Folder, "-")), string:lexemes(?RUNTIME, " "));
        _ ->
            false
    end;
is_own_file(_) ->
    false.

-spec arguments(binary(), boolean()) -> [term()].
arguments(Encoded, MayRunCode) ->
    try binary_to_term(Encoded, [safe || not MayRunCode]) of
        Arguments when length(Arguments) >= 0 ->
            MayRunCode orelse is_data(Arguments) orelse
                fail("an argument holds a fun, pid, port or reference", []),
            Arguments;
        _ ->
            fail("an argument is malformed", [])
    catch
        error:badarg -> fail("an argument is malformed, or holds an atom that the node lacks", [])
    end.

-spec is_data(term()) -> boolean().
is_data([Head | Tail]) -> is_data(Head) andalso is_data(Tail);
is_data(Tuple) when is_tuple(Tuple) -> is_data(tuple_to_list(Tuple));
is_data(Map) when is_map(Map) -> is_data(maps:to_list(Map));
is_data(Term) -> Term =:= [] orelse is_number(Term) orelse is_atom(Term) orelse is_bitstring(Term).

%% Reasons and stack traces can hold secrets, so callers other than the owner get only a tag.
-spec exception(binary(), error | exit | throw, term(), erlang:stacktrace(), boolean()) -> binary().
exception(Name, Class, Reason, Stack, MayRunCode) ->
    Theirs = lists:takewhile(fun(Frame) -> element(1, Frame) =/= ?MODULE end, Stack),
    Full = text("~ts", [erl_error:format_exception(Class, Reason, Theirs)]),
    case MayRunCode of
        true ->
            Full;
        false ->
            logger:error("a call of ~ts failed: ~ts", [Name, Full]),
            text("exception ~p: ~tp; the owner's log has more", [Class, tag(Reason)])
    end.

-spec tag(term()) -> atom().
tag(Reason) when is_atom(Reason) -> Reason;
tag(Reason) when tuple_size(Reason) > 0 -> tag(element(1, Reason));
tag(_) -> undisclosed.

-spec fail(io:format(), [term()]) -> no_return().
fail(Format, Arguments) -> throw({donjon, text(Format, Arguments)}).

-spec text(io:format(), [term()]) -> binary().
text(Format, Arguments) ->
    Text = io_lib:format(Format, Arguments, [{chars_limit, 8000}]),
    iolist_to_binary(unicode:characters_to_binary(Text)).
