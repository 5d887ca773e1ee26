%% OTP's own shell or IEx, for the owner. This module is the shell's terminal: in each exchange,
%% `donjon shell' brings a line of input and takes away what has been printed.
-module(donjon_shell).

-export([exchange/2, exchange/3]).

%% An exchange returns after this long, even if nothing has been printed.
-define(POLL, 1000).
%% A shell ends when its owner has not been heard from for this long.
-define(ABANDONED, 3600000).
%% Past this much unread output, whoever prints has to wait.
-define(BACKLOG, 262144).

%% A line, nothing new, or the end of the input.
-type input() :: binary() | null | false.
%% The prompt at which the shell waits, `null' if it is busy, or `false' if it has ended.
-type status() :: binary() | null | false.
-type scanner() :: fun((term(), string()) -> {done, term(), string()} | {more, term()}).

-record(reader, {from :: pid(), tag :: term(), prompt :: binary(), scan :: scanner(), so_far :: term()}).
-record(state, {
    shell :: pid() | ended,
    %% Whether lines are read as binaries.
    is_binary :: boolean(),
    input = [] :: string(),
    output = [] :: iolist(),
    size = 0 :: non_neg_integer(),
    reader :: #reader{} | undefined
}).

-spec exchange(binary(), input()) -> [binary() | status()].
exchange(Id, Input) ->
    exchange(Id, Input, erlang:module_loaded(elixir)).

-spec exchange(binary(), input(), boolean()) -> [binary() | status()].
exchange(Id, Input, WantsIex) ->
    Terminal = terminal(Id, WantsIex),
    Monitor = monitor(process, Terminal),
    Terminal ! {exchange, self(), Input},
    receive
        {Terminal, Output, Status} -> [Output, Status];
        {'DOWN', Monitor, _, _, _} -> [<<>>, false]
    end.

-spec terminal(binary(), boolean()) -> pid().
terminal(Id, WantsIex) ->
    Name = binary_to_atom(<<"donjon_shell_", Id/binary>>),
    case whereis(Name) of
        Pid when is_pid(Pid) ->
            Pid;
        _ ->
            Pid = spawn(fun() -> init(WantsIex) end),
            true = register(Name, Pid),
            Pid
    end.

-spec init(boolean()) -> ok.
init(WantsIex) ->
    IsIex = WantsIex andalso element(1, application:ensure_all_started(iex)) =:= ok,
    true = group_leader(self(), self()),
    Shell =
        case IsIex of
            true -> spawn(iex_server(), run, [[]]);
            false -> shell:start(true, false)
        end,
    _ = monitor(process, Shell),
    idle(#state{shell = Shell, is_binary = IsIex}).

%% Only an Elixir release has this module. A direct call would fail xref.
-spec iex_server() -> module().
iex_server() -> 'Elixir.IEx.Server'.

%% No exchange is under way.
-spec idle(#state{}) -> ok.
idle(State) ->
    receive
        {exchange, From, false} ->
            answer(From, finish(State));
        {exchange, From, Input} ->
            Line = [Char || is_binary(Input), Char <- unicode:characters_to_list(Input)],
            busy(From, read(State#state{input = State#state.input ++ Line}));
        {io_request, _, _, _} = Request when State#state.size < ?BACKLOG ->
            idle(serve(Request, State))
    after ?ABANDONED ->
        _ = finish(State),
        ok
    end.

-spec busy(pid(), #state{}) -> ok.
busy(From, #state{shell = Shell, reader = Reader, size = Size} = State) ->
    Patience =
        if
            Reader =/= undefined -> 0;
            Size > 0 -> 20;
            true -> ?POLL
        end,
    receive
        {io_request, _, _, _} = Request when Size < ?BACKLOG -> busy(From, serve(Request, State));
        {'DOWN', _, process, Shell, _} -> answer(From, State#state{shell = ended})
    after Patience -> answer(From, State)
    end.

-spec answer(pid(), #state{}) -> ok.
answer(From, #state{shell = Shell, reader = Reader, output = Output} = State) ->
    Status =
        if
            Shell =:= ended -> false;
            Reader =:= undefined -> null;
            true -> Reader#reader.prompt
        end,
    From ! {self(), iolist_to_binary(Output), Status},
    case Shell of
        ended -> ok;
        _ -> idle(State#state{output = [], size = 0})
    end.

%% The shell is killed, because at the end of its input it would halt the node.
-spec finish(#state{}) -> #state{}.
finish(#state{shell = Shell} = State) ->
    _ = is_pid(Shell) andalso exit(Shell, kill),
    State#state{shell = ended}.

-spec serve({io_request, pid(), term(), term()}, #state{}) -> #state{}.
serve({io_request, From, Tag, Request}, State) ->
    try request(Request, State) of
        {read, _, _} when State#state.reader =/= undefined ->
            reply(From, Tag, {error, ebusy}, State);
        {read, Prompt, Scan} ->
            Text = text(io_lib:format_prompt(Prompt, unicode)),
            Reader = #reader{from = From, tag = Tag, prompt = Text, scan = Scan, so_far = []},
            read(State#state{reader = Reader});
        {Reply, Next} ->
            reply(From, Tag, Reply, Next)
    catch
        error:_ -> reply(From, Tag, {error, request}, State)
    end.

-spec request(term(), #state{}) -> {term(), #state{}} | {read, term(), scanner()}.
request({put_chars, Encoding, Module, Function, Arguments}, State) ->
    request({put_chars, Encoding, apply(Module, Function, Arguments)}, State);
request({put_chars, Encoding, Chars}, #state{output = Output, size = Size} = State) ->
    Text = text(unicode:characters_to_list(Chars, Encoding)),
    {ok, State#state{output = [Output, Text], size = Size + byte_size(Text)}};
request({get_until, _, Prompt, Module, Function, More}, _) ->
    {read, Prompt, fun(SoFar, Chars) -> apply(Module, Function, [SoFar, Chars | More]) end};
request({get_line, _, Prompt}, #state{is_binary = IsBinary}) ->
    {read, Prompt, fun(SoFar, Chars) -> scan_line(SoFar, Chars, IsBinary) end};
request({requests, Requests}, State) ->
    lists:foldl(fun(Request, {ok, Next}) -> request(Request, Next) end, {ok, State}, Requests);
request(getopts, State) ->
    {[{binary, State#state.is_binary}, {encoding, unicode}], State};
request(_, State) ->
    {{error, enotsup}, State}.

-spec scan_line(string(), string(), boolean()) -> {done, string() | binary(), string()} | {more, string()}.
scan_line(SoFar, Chars, IsBinary) ->
    case lists:splitwith(fun(Char) -> Char =/= $\n end, Chars) of
        {Start, [$\n | Rest]} when IsBinary -> {done, text([SoFar, Start, $\n]), Rest};
        {Start, [$\n | Rest]} -> {done, SoFar ++ Start ++ "\n", Rest};
        _ -> {more, SoFar ++ Chars}
    end.

-spec read(#state{}) -> #state{}.
read(#state{reader = #reader{scan = Scan} = Reader, input = [_ | _] = Input} = State) ->
    case Scan(Reader#reader.so_far, Input) of
        {done, Result, Rest} ->
            #reader{from = From, tag = Tag} = Reader,
            reply(From, Tag, Result, State#state{reader = undefined, input = Rest});
        {more, SoFar} ->
            State#state{reader = Reader#reader{so_far = SoFar}, input = []}
    end;
read(State) ->
    State.

-spec reply(pid(), term(), term(), #state{}) -> #state{}.
reply(From, Tag, Reply, State) ->
    From ! {io_reply, Tag, Reply},
    State.

-spec text(term()) -> binary().
text(Chars) ->
    iolist_to_binary(unicode:characters_to_binary(Chars)).
