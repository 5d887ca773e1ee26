//! What the relay must pass on unchanged: every byte, and how a connection ends.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener};
use std::time::Duration;

use donjon_test_needs::needs;
use donjon_tests::{DEBIAN_OTP, Process, eventually};
use rustix::net::sockopt::set_socket_linger;

use crate::rig::{Rig, connect, visit};

#[needs(linux, root)]
#[test]
fn bytes_arrive_in_order_and_each_direction_ends_by_itself() {
    let rig = Rig::with("--allow-listen 8000");
    rig.eval("inside:echo(8000, [])");
    // More than all the buffers on the way hold, so that each hop has to wait for the next.
    let sent: Vec<u8> = (0..4u32 << 20).flat_map(u32::to_be_bytes).collect();
    let streams = [visit("127.0.0.1:8000"), rig.on_remote(|| visit("192.0.2.2:8000"))];
    std::thread::scope(|scope| {
        for (mut stream, sent) in streams.iter().zip([&sent; 2]) {
            scope.spawn(move || {
                stream.write_all(sent).and(stream.shutdown(Shutdown::Write)).unwrap()
            });
        }
        for mut stream in &streams {
            let mut received = Vec::new();
            stream.read_to_end(&mut received).unwrap();
            assert!(received.strip_suffix(b"end") == Some(&sent), "{} bytes", received.len());
        }
    });
}

#[needs(process, root)]
#[test]
fn a_reset_passes_either_way() {
    let rig = Rig::with("--allow-listen 8000");
    rig.eval("{ok, L} = gen_tcp:listen(8000, [{active, false}, {show_econnreset, true}])");

    let visitor = connect("127.0.0.1:8000");
    rig.eval("{ok, A} = gen_tcp:accept(L)");
    set_socket_linger(visitor, Some(Duration::ZERO)).unwrap();
    assert_eq!(rig.eval("gen_tcp:recv(A, 0, 120000)"), "{error,econnreset}");

    let (mut visitor, mut last_words) = (connect("127.0.0.1:8000"), Vec::new());
    rig.eval(
        r#"{ok, B} = gen_tcp:accept(L), gen_tcp:send(B, "sorry"),
           inet:setopts(B, [{linger, {true, 0}}]), gen_tcp:close(B)"#,
    );
    assert_eq!(
        visitor.read_to_end(&mut last_words).unwrap_err().kind(),
        ErrorKind::ConnectionReset
    );
    assert_eq!(last_words, b"sorry");
}

#[needs(linux, root)]
#[test]
fn what_a_run_sends_as_it_ends_arrives() {
    let rig = Rig::new();
    let listener = rig.on_remote(|| TcpListener::bind("192.0.2.1:7000").unwrap());
    rig.machine.file(
        "send.erl",
        "-module(send). -export([main/1]).
         main(_) ->
             {ok, Socket} = gen_tcp:connect({192,0,2,1}, 7000, []),
             ok = gen_tcp:send(Socket, <<0:(8 bsl 20)/unit:8>>),
             ok = gen_tcp:close(Socket).",
    );
    let line = format!("run --runtime {DEBIAN_OTP} --allow-connect 7000 send.erl");
    let mut run = Process::spawn(&mut rig.command(&line));
    listener.set_nonblocking(true).unwrap();
    let mut sender = eventually("it connects", || listener.accept().ok()).0;
    assert_eq!(std::io::copy(&mut sender, &mut std::io::sink()).unwrap(), 8 << 20);
    assert!(run.0.wait().unwrap().success());
}
