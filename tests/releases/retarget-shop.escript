#!/usr/bin/env escript
%% Moves an unpacked shop release, in the current directory, to the OTP that runs this script.
%%
%% Debian's rebar3 can neither run on the newest OTP nor read its modules. So relx's layout, start
%% script and configuration are kept, and the rest is remade with systools, as relx would make it.
-mode(compile).

main([Sources]) ->
    [Folder] = [filename:dirname(Rel) || Rel <- filelib:wildcard("releases/*/shop.rel")],
    {ok, [{release, Id, {erts, OldErts}, OldApps}]} = file:consult(Folder ++ "/shop.rel"),
    [Ebin] = filelib:wildcard("lib/shop-*/ebin"),
    true = code:add_patha(Ebin),
    [{ok, _} = compile:file(File, [report, {outdir, Ebin}])
     || File <- filelib:wildcard(Sources ++ "/*.erl")],

    Apps = [{App, version(App)} || {App, _} <- OldApps],
    Variables =
        case filelib:is_dir("erts-" ++ OldErts) of
            true -> replace_runtime(OldErts, lists:keydelete(shop, 1, OldApps)), [];
            false -> [{"SYSTEM_LIB_DIR", code:lib_dir()}]
        end,
    make_boot_files(Folder, Id, Apps, [{variables, Variables}]),
    NamingErts = ["releases/start_erl.data" | filelib:wildcard("bin/shop*")],
    [replace_text(File, OldErts, erts()) || File <- NamingErts],
    [ok = file:delete(File) || File <- filelib:wildcard("releases/RELEASES")],
    ok.

replace_runtime(OldErts, OldApps) ->
    ok = file:del_dir_r("erts-" ++ OldErts),
    Erts = "erts-" ++ erts(),
    copy(filename:join(code:root_dir(), Erts), "bin/*", Erts),
    [begin
         ok = file:del_dir_r(lists:concat(["lib/", App, "-", OldVersion])),
         copy(code:lib_dir(App), "{ebin,priv}/**", lists:concat(["lib/", App, "-", version(App)]))
     end || {App, OldVersion} <- OldApps].

make_boot_files(Folder, Id, Apps, Options) ->
    Core = [{App, version(App)} || App <- [kernel, stdlib]],
    make_boot_file(Folder, "start_clean", Id, Core, Options),
    make_boot_file(Folder, "no_dot_erlang", Id, Core, [no_dot_erlang | Options]),
    copy_file(Folder ++ "/no_dot_erlang.boot", "bin/no_dot_erlang.boot"),
    %% Last, so that shop.rel is left describing the whole release.
    make_boot_file(Folder, "start", Id, Apps, Options),
    copy_file(Folder ++ "/shop.rel", "releases/shop.rel").

make_boot_file(Folder, Name, Id, Apps, Options) ->
    Release = {release, Id, {erts, erts()}, Apps},
    ok = file:write_file(Folder ++ "/shop.rel", io_lib:format("~p.~n", [Release])),
    Output = [silent, no_warn_sasl, {outdir, Folder}, {script_name, Name}],
    {ok, _, _} = systools:make_script(Folder ++ "/shop", Output ++ Options),
    ok = file:delete(filename:join(Folder, Name ++ ".script")).

erts() ->
    erlang:system_info(version).

version(App) ->
    _ = application:load(App),
    {ok, Version} = application:get_key(App, vsn),
    Version.

copy(From, Pattern, To) ->
    [copy_file(filename:join(From, File), filename:join(To, File))
     || File <- filelib:wildcard(Pattern, From), filelib:is_regular(filename:join(From, File))].

copy_file(From, To) ->
    ok = filelib:ensure_dir(To),
    {ok, _} = file:copy(From, To),
    {ok, Info} = file:read_file_info(From),
    ok = file:write_file_info(To, Info).

replace_text(File, Old, New) ->
    {ok, Text} = file:read_file(File),
    ok = file:write_file(File, binary:replace(Text, list_to_binary(Old), list_to_binary(New))).
