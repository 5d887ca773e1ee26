//! What Erlang code cannot have under Gramine is named in the log, and the node lives on.

use std::net::TcpListener;

use donjon_test_needs::needs;
use donjon_tests::{DEBIAN_OTP, Machine, Outcome, eventually, free_port, newest_otp};

use crate::gramine::notices;

/// The oldest and the newest OTP, or none without Gramine.
fn otps() -> [String; 2] {
    [DEBIAN_OTP.into(), newest_otp()]
}

/// Runs expressions, and checks that they print `expected`.
#[track_caller]
fn run(machine: &Machine, otp: &str, options: &[&str], code: &str, expected: &str) -> Outcome {
    let main = format!("main(_) -> io:format(\"<~w>~n\", [begin {code} end]).");
    let file = machine.file("try.erl", format!("-module('try'). -export([main/1]). {main}"));
    let outcome = machine.donjon(&[&["run", "--runtime", otp], options, &[&file]].concat());
    let expected = format!("<{expected}>");
    assert!(outcome.status == 0 && outcome.stdout.contains(&expected), "{outcome:#?}");
    outcome
}

#[needs(sgx, newest_otp)]
#[test]
fn a_node_that_asks_for_nothing_is_told_nothing() {
    for otp in otps() {
        let code = r#"inet:getaddr("localhost", inet)"#;
        let outcome = run(&Machine::default(), &otp, &[], code, "{ok,{127,0,0,1}}");
        assert_eq!(notices(&outcome), [""; 0]);
    }
}

#[needs(sgx, newest_otp)]
#[test]
fn each_refusal_is_named_once_and_then_counted() {
    for otp in otps() {
        let peer = TcpListener::bind("127.0.0.1:0").unwrap();
        let (allowed, closed) = (free_port().to_string(), free_port());
        let peer = peer.local_addr().unwrap().port();
        let code = format!(
            "[{{error, eacces}} = gen_tcp:connect({{127,0,0,1}}, {peer}, []) || _ <- lists:seq(1, 25)],
             {{ok, _}} = gen_tcp:listen({allowed}, [{{ip, loopback}}]),
             {{error, eacces}} = gen_tcp:listen({closed}, [{{ip, loopback}}]),
             {{error, eacces}} = gen_tcp:listen(0, [{{ip, loopback}}]),
             {{error, _}} = gen_udp:open(0, [{{ip, loopback}}]),
             epipe = try open_port({{spawn, \"true\"}}, []) catch error:Why -> Why end,
             [try os:cmd(\"echo a\") catch _:_ -> failed end || _ <- lists:seq(1, 9)],
             alive"
        );
        let outcome = run(&Machine::default(), &otp, &["--allow-listen", &allowed], &code, "alive");
        let connect = format!("connect to 127.0.0.1:{peer} refused; add --allow-connect {peer}");
        let program = "starting a program refused: on sgx there is no os:cmd, and no port program";
        let expected = [
            &connect,
            &format!("{connect} (10 times)"),
            &format!("listen on port {closed} refused; add --allow-listen {closed}"),
            "bind to port 0 refused: on sgx only the ports of --allow-listen can be bound",
            "UDP refused: there is none on sgx, not even for inet:gethostname and inet:getifaddrs",
            program,
            &format!("{program} (10 times)"),
        ];
        assert_eq!(notices(&outcome), expected);
    }
}

#[needs(sgx)]
#[test]
fn a_named_enclave_has_its_refusals_in_its_log() {
    let machine = Machine::default();
    machine.line("start beam --name app").ok();
    let port = free_port();
    machine.line(&format!("call app gen_tcp:listen {port} []")).ok();
    let line = format!("donjon: listen on port {port} refused; add --allow-listen {port}");
    eventually(&line, || machine.line("logs app").ok().contains(&line).then_some(()));
}

#[needs(sgx, newest_otp)]
#[test]
fn flags_that_cannot_work_are_named_and_stop_nothing() {
    for otp in otps() {
        let flags = "ERL_FLAGS=-sname n -heart +sbt db -proto_dist inet_tls -erl_epmd_port 4370 \
                     -start_epmd false";
        let outcome = run(&Machine::default(), &otp, &["--env", flags], "node()", "n@localhost");
        let named: Vec<_> = notices(&outcome).iter().flat_map(|it| it.split(' ').next()).collect();
        assert_eq!(named, ["-heart", "+sbt", "-proto_dist", "-erl_epmd_port"]);
    }
}

#[needs(sgx, newest_otp)]
#[test]
fn os_mon_starts_and_says_what_it_lacks() {
    for otp in otps() {
        let code = "{ok, _} = application:ensure_all_started(os_mon), memsup:get_memory_data(),
                    logger_std_h:filesync(default), is_pid(whereis(os_mon_sup))";
        let outcome = run(&Machine::default(), &otp, &[], code, "true");
        assert!(outcome.stdout.contains("OS_MON (memsup) called by"), "{outcome:#?}");
    }
}

#[needs(sgx, newest_otp)]
#[test]
fn an_inetrc_of_the_workloads_own_works() {
    let lookup = r#"[element(2, inet:getaddr(It, inet)) || It <- ["localhost", "db"]]"#;
    let host = r#"{host, {127,0,0,7}, ["db"]}."#;
    let (known, unknown) = ("[{127,0,0,1},{127,0,0,7}]", "[{127,0,0,1},nxdomain]");
    for otp in otps() {
        let machine = Machine::default();
        let with = |text: &str, variable: &str, expected: &str| {
            let options = ["--file", &machine.file("own", text), "--env", variable];
            run(&machine, &otp, &options, lookup, expected)
        };
        assert_eq!(notices(&with("% only a comment", "ERL_INETRC=own", unknown)), [""; 0]);
        with(host, r#"ERL_FLAGS=-kernel inetrc '"own"'"#, known);

        let native = with(&format!("{host} {{lookup, [native]}}."), "ERL_INETRC=own", known);
        assert!(notices(&native)[0].starts_with("`native` in the inetrc"), "{native:#?}");
        let missing = with("", "ERL_INETRC=other", unknown);
        assert!(missing.stderr.contains("cannot read the inetrc other"), "{missing:#?}");
        with("{lookup, [file]", "ERL_INETRC=own", unknown);
    }
}
