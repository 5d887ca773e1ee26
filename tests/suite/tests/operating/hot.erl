%% Upgrades the running release to a copy of itself, with OTP's release handler.
-module(hot).
-export([upgrade/0, booted/0]).

upgrade() ->
    {Name, Old} = init:script_id(),
    [From, To] = [filename:join([os:getenv("RELEASE_ROOT"), "releases", It]) || It <- [Old, "9.9.9"]],
    "" = os:cmd("cp -r " ++ From ++ " " ++ To),
    Rel = filename:join(To, Name ++ ".rel"),
    {ok, [Release]} = file:consult(Rel),
    ok = file:write_file(Rel, io_lib:format("~p.", [setelement(2, Release, {Name, "9.9.9"})])),
    {ok, Boot} = file:read_file(filename:join(To, "start.boot")),
    Script = setelement(2, binary_to_term(Boot), {Name, "9.9.9"}),
    ok = file:write_file(filename:join(To, "start.boot"), term_to_binary(Script)),
    Relup = {"9.9.9", [{Old, [], [point_of_no_return]}], [{Old, [], [point_of_no_return]}]},
    ok = file:write_file(filename:join(To, "relup"), io_lib:format("~p.", [Relup])),
    {ok, _} = release_handler:set_unpacked(Rel, []),
    {ok, _, _} = release_handler:install_release("9.9.9"),
    ok = release_handler:make_permanent("9.9.9"),
    %% The release's script names its version, so rebar3's own upgrade replaces that too.
    Start = filename:join([os:getenv("RELEASE_ROOT"), "bin", Name]),
    {ok, Text} = file:read_file(Start),
    file:write_file(Start, string:replace(Text, "REL_VSN=\"" ++ Old, "REL_VSN=\"9.9.9")).

booted() -> list_to_binary(element(2, init:script_id())).
