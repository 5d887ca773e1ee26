%% @doc Reads the host's events from one connection at a time. It never writes to the socket, and
%% is never told whether an event matched.
-module(watchlist_feed).

-export([listen/2, start_link/1]).

-define(MAX_LINE_BYTES, 64).

-spec listen(inet:ip_address(), inet:port_number()) -> {ok, gen_tcp:socket()} | {error, term()}.
listen(Address, Port) ->
    gen_tcp:listen(Port, [
        binary,
        {ip, Address},
        {reuseaddr, true},
        {active, false},
        {packet, line},
        {packet_size, ?MAX_LINE_BYTES}
    ]).

-spec start_link(gen_tcp:socket()) -> {ok, pid()}.
start_link(Listener) ->
    {ok, proc_lib:spawn_link(fun() -> accept(Listener) end)}.

-spec accept(gen_tcp:socket()) -> ok.
accept(Listener) ->
    case gen_tcp:accept(Listener) of
        {ok, Socket} ->
            read(Socket),
            accept(Listener);
        {error, econnaborted} ->
            accept(Listener);
        {error, Reason} ->
            exit({accept, Reason})
    end.

%% One line at a time, so a fast sender fills its own TCP window and not the matcher's mailbox.
-spec read(gen_tcp:socket()) -> ok.
read(Socket) ->
    case gen_tcp:recv(Socket, 0) of
        {ok, Line} ->
            watchlist_matcher:observe(watchlist_event:parse(Line)),
            read(Socket);
        {error, _ClosedOrLineTooLong} ->
            gen_tcp:close(Socket)
    end.
