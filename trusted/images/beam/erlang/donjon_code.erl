%% Compiles and loads the modules that the owner sends, and runs `main/1'.
-module(donjon_code).

-export([run/0, check/1, load/2]).

-type object() :: {module(), file:filename(), binary()}.

%% The entry of `donjon run'. Ends the node as escript would.
-spec run() -> no_return().
run() ->
    [File | Arguments] = init:get_plain_arguments(),
    try
        {Module, _, _} = Object = object(File),
        ok = install(Object),
        erlang:function_exported(Module, main, 1) orelse
            fail("~ts does not export main/1", [filename:basename(File)]),
        Module:main(Arguments)
    of
        _ -> stop(0)
    catch
        throw:{donjon, Message} ->
            die(Message);
        Class:Reason:Stack ->
            Theirs = lists:takewhile(fun(Frame) -> element(1, Frame) =/= ?MODULE end, Stack),
            die(erl_error:format_exception(Class, Reason, Theirs))
    end.

-spec die(unicode:chardata()) -> no_return().
die(Message) ->
    ok = io:setopts(standard_error, [{encoding, unicode}]),
    io:format(standard_error, "~ts~n", [Message]),
    stop(1).

%% Older OTPs answer `io:format' before its port has the text, and all standard streams share one
%% lock, so `halt' can overtake the last output. A `port_info' call is queued behind that output.
-spec stop(0 | 1) -> no_return().
stop(Status) ->
    lists:foreach(fun(Port) -> await_written(Port, 100) end, erlang:ports()),
    halt(Status).

-spec await_written(port(), non_neg_integer()) -> ok.
await_written(Port, Tries) ->
    case {erlang:port_info(Port, queue_size), erlang:port_info(Port, name)} of
        {{queue_size, Size}, {name, "2/2"}} when Size > 0, Tries > 0 ->
            timer:sleep(10),
            await_written(Port, Tries - 1);
        _ ->
            ok
    end.

%% Fails unless every file can be loaded, and keeps the results for `load/2'.
-spec check([binary()]) -> ok.
check(Files) ->
    Objects = [object(unicode:characters_to_list(File)) || File <- Files],
    lists:foreach(fun check_loadable/1, Objects),
    [Folder | _] = [filename:dirname(File) || File <- Files],
    ok = file:write_file(filename:join(Folder, ".checked"), term_to_binary(Objects)).

-spec load(binary() | null, #{binary() => binary()}) -> ok.
load(Folder, Variables) ->
    Text = fun unicode:characters_to_list/1,
    maps:foreach(fun(Name, Value) -> os:putenv(Text(Name), Text(Value)) end, Variables),
    lists:foreach(fun install/1, checked(Folder)).

-spec checked(binary() | null) -> [object()].
checked(null) ->
    [];
checked(Folder) ->
    {ok, Objects} = file:read_file(filename:join(Folder, ".checked")),
    binary_to_term(Objects).

-spec check_loadable(object()) -> ok.
check_loadable({Module, File, _} = Object) ->
    case code:is_sticky(Module) orelse lists:prefix("donjon_", atom_to_list(Module)) of
        true -> reject(File, Module, sticky_directory);
        false -> ok
    end,
    case code:prepare_loading([Object]) of
        {ok, _} -> ok;
        {error, [{_, on_load_not_allowed}]} -> ok;
        {error, [{_, Reason}]} -> reject(File, Module, Reason)
    end.

-spec install(object()) -> ok.
install({Module, File, Code}) ->
    case code:load_binary(Module, File, Code) of
        {module, Module} -> ok;
        {error, Reason} -> reject(File, Module, Reason)
    end.

-spec reject(file:filename(), module(), term()) -> no_return().
reject(File, Module, sticky_directory) ->
    fail("~ts: the module name ~tp belongs to OTP or Donjon", [filename:basename(File), Module]);
reject(File, _, Reason) when is_atom(Reason), Reason =/= badfile ->
    fail("~ts cannot be loaded: ~tp", [filename:basename(File), Reason]);
%% A file that uses a newer OTP's features fails with an undocumented reason, so any other term
%% lands here.
reject(File, Module, _) ->
    Name = filename:basename(File),
    case beam_lib:version(File) of
        {ok, {Other, _}} when Other =/= Module, Other =/= '' ->
            fail("~ts holds the module ~tp; name the file after it", [Name, Other]);
        _ ->
            fail(
                "~ts was compiled by a newer OTP than this runtime's ~ts, or is damaged; "
                "recompile it, or choose the newer OTP with --runtime",
                [Name, erlang:system_info(otp_release)]
            )
    end.

-spec object(file:filename()) -> object().
object(File) ->
    case lists:reverse(File) of
        [M, A, E, B, $. | _] when [B bor 32, E bor 32, A bor 32, M bor 32] =:= "beam" ->
            {ok, Code} = file:read_file(File),
            {list_to_atom(filename:rootname(filename:basename(File))), File, Code};
        _ ->
            compile(File)
    end.

-spec compile(file:filename()) -> object().
compile(File) ->
    ok = load_compiler(),
    Name = filename:basename(File),
    Forms = parse(File),
    Options = lists:flatten([Option || {attribute, _, compile, Option} <- Forms]),
    _ = [load_from_runtime(Transform) || {parse_transform, Transform} <- Options],
    case compile:noenv_forms(Forms, [return_errors, {source, Name}]) of
        {ok, Module, Code} ->
            {Module, File, Code};
        {error, [], Warnings} ->
            fail("~ts", [problems(Warnings)]);
        {error, Errors, _} ->
            fail("~ts", [problems(Errors)])
    end.

%% A release seldom has OTP's headers. Missing ones are copied from the runtime into a folder in
%% which applications have no version in their names, as `-include_lib' expects.
-spec parse(file:filename()) -> [term()].
parse(File) ->
    parse(File, "/tmp/.donjon-headers-" ++ integer_to_list(erlang:unique_integer([positive])), []).

-spec parse(file:filename(), file:filename(), [string()]) -> [term()].
parse(File, Folder, Copied) ->
    Includes = [filename:dirname(File), "."] ++ [Folder || Copied =/= []],
    Options = [{includes, Includes}, {source_name, filename:basename(File)}, {location, {1, 1}}],
    {ok, Forms} = epp:parse_file(File, Options),
    Missing = [hd(string:split(Header, "/")) || {error, {_, epp, {include, lib, Header}}} <- Forms],
    case lists:usort(Missing) -- Copied of
        [] ->
            _ = [file:del_dir_r(Folder) || Copied =/= []],
            Forms;
        Applications ->
            lists:foreach(fun(Application) -> copy_headers(Application, Folder) end, Applications),
            parse(File, Folder, Applications ++ Copied)
    end.

-spec copy_headers(string(), file:filename()) -> ok.
copy_headers(Application, Folder) ->
    Copy = fun(Header) ->
        Target = filename:join([Folder, Application, "include", filename:basename(Header)]),
        ok = filelib:ensure_dir(Target),
        {ok, _} = file:copy(Header, Target)
    end,
    Headers = filelib:wildcard("/otp/lib/*/include/*.hrl"),
    lists:foreach(Copy, [It || It <- Headers, lists:prefix("/otp/lib/" ++ Application ++ "-", It)]).

-spec problems([{file:filename(), [erl_lint:error_info()]}]) -> unicode:chardata().
problems(ByFile) ->
    lists:join($\n, [
        io_lib:format("~ts:~ts ~ts", [filename:basename(File), place(Where), By:format_error(What)])
     || {File, Problems} <- ByFile, {Where, By, What} <- Problems
    ]).

-spec place(erl_anno:location() | none) -> iodata().
place({Line, Column}) -> io_lib:format("~b:~b:", [Line, Column]);
place(none) -> "";
place(Line) -> io_lib:format("~b:", [Line]).

-spec load_compiler() -> ok.
load_compiler() ->
    load_from_runtime(compile) orelse
        fail("this runtime has no compiler; deploy a .beam instead", []),
    ok.

%% A release seldom has the compiler, and in embedded mode nothing is loaded on demand. So unless
%% `Module' can be loaded already, this loads the whole application that holds it from the runtime.
-spec load_from_runtime(term()) -> boolean().
load_from_runtime(Module) when is_atom(Module) ->
    IsLoaded = fun(It) -> code:ensure_loaded(It) =:= {module, It} end,
    IsLoaded(Module) orelse
        begin
            _ = [
                code:load_abs(filename:rootname(File))
             || Ebin <- filelib:wildcard("/otp/lib/*/ebin"),
                filelib:is_regular(filename:join(Ebin, atom_to_list(Module) ++ ".beam")),
                File <- filelib:wildcard(Ebin ++ "/*.beam"),
                not IsLoaded(list_to_atom(filename:basename(File, ".beam")))
            ],
            IsLoaded(Module)
        end;
load_from_runtime(_) ->
    false.

-spec fail(io:format(), [term()]) -> no_return().
fail(Format, Arguments) ->
    throw({donjon, unicode:characters_to_binary(io_lib:format(Format, Arguments))}).
