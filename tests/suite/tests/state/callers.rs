//! A caller sends data, learns no secrets from errors, and cannot keep the owner out.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use donjon_protocol::encoding::Deframer;
use donjon_protocol::session::{Answer, Envelope, MAX_MESSAGE, Request};
use donjon_protocol::tls::Tls;
use donjon_protocol::value::Value;
use donjon_session::Address;
use donjon_session::host_client::HostClient;
use donjon_tests::eventually;
use serde_json::json;

use crate::app::App;

#[test]
fn a_caller_makes_no_atoms_passes_no_funs_and_sees_no_details() {
    let app = App::with_probe(&[]);
    let caller = app.caller("web", &["call:*"]);
    let (mut owners, mut theirs) = (app.session(), caller.session());
    let is_known = |name: &str| app.call("probe:is_known", json!([name])).json() == true;

    let in_external_format = Value::Term([&[131, 119, 10][..], b"novel_term"].concat());
    let atoms =
        [("novel_atom", Value::Atom("novel_atom".into())), ("novel_term", in_external_format)];
    for (name, atom) in atoms {
        let error = theirs.call("probe:echo", vec![atom.clone()], false).unwrap_err();
        assert!(error.to_string().contains("atom") && !is_known(name), "{error}");
        owners.call("probe:echo", vec![atom.clone()], false).unwrap();
        assert!(is_known(name));
        theirs.call("probe:echo", vec![atom], false).unwrap();
    }
    caller.call("novel_module:f", json!([])).fails(1, "not an exported function");
    caller.call("probe:novel_function", json!([])).fails(1, "not an exported function");
    assert!(!is_known("novel_module") && !is_known("novel_function"));

    for source in ["probe:a_fun", "probe:a_pid"] {
        let (term, _) = owners.call(source, Vec::new(), false).unwrap();
        let error = theirs.call("probe:echo", vec![term.clone()], false).unwrap_err();
        assert!(error.to_string().contains("holds a fun, pid"), "{error}");
        owners.call("probe:echo", vec![term], false).unwrap();
    }

    for function in ["probe:raise", "probe:leave"] {
        let told = caller.call(function, json!([])).fails(1, "bad_password").stderr;
        assert!(!told.contains("hunter2") && !told.contains("probe.erl"), "{told}");
    }
    eventually("the log has it", || app.order("logs", &[]).ok().contains("hunter2").then_some(()));
    app.call("probe:raise", json!([])).fails(1, "hunter2").fails(1, "probe.erl");
}

/// A caller's session that sends calls and never reads their answers.
struct UnreadSession {
    socket: TcpStream,
    tls: Tls,
}

impl UnreadSession {
    fn connect(app: &App, caller: &App) -> Self {
        let (mut socket, enclave) = (visit(app), caller.enclave());
        let (mut tls, mut inbox) =
            (Tls::client(enclave.key()).unwrap(), Deframer::new(MAX_MESSAGE));
        while inbox.pop::<Envelope<Answer>>().unwrap().is_none() {
            let (mut flight, mut received) = (Vec::new(), [0; 4096]);
            tls.drain(&mut flight);
            socket.write_all(&flight).unwrap();
            let length = socket.read(&mut received).unwrap();
            assert!(length > 0, "the enclave hung up");
            tls.absorb(&received[..length], &mut inbox).unwrap();
        }
        socket.set_write_timeout(Some(Duration::from_millis(300))).unwrap();
        Self { socket, tls }
    }

    /// Sends as many of the calls as the enclave takes.
    fn flood(mut self, function: &str, count: u64) -> Self {
        let mut bytes = Vec::new();
        for id in 1..=count {
            let arguments = Value::List(Vec::new());
            let body = Request::Call { function: function.into(), arguments, receipt: false };
            self.tls.seal(&Envelope { id, body }, &mut bytes);
        }
        let _ = self.socket.write_all(&bytes);
        self
    }
}

/// A connection that has got past the launcher.
fn visit(app: &App) -> TcpStream {
    let (host_client, owner) =
        (HostClient::connect(&Address::Remote(app.address.clone())), app.enclave());
    host_client.unwrap().request_session(owner.key().public_key(), &owner.name).unwrap()
}

#[test]
fn a_caller_that_stalls_or_floods_blocks_nobody_else() {
    let app = App::with_probe(&[]);
    let (rude, polite) = (app.caller("rude", &["call:*"]), app.caller("polite", &["call:*"]));
    let pid = app.pid("app");

    let _silent: Vec<_> = (0..50).map(|_| visit(&app)).collect();
    let _unread =
        UnreadSession::connect(&app, &app.caller("greedy", &["call:*"])).flood("probe:bulk", 3000);
    let _hung = UnreadSession::connect(&app, &rude).flood("probe:hang", 20_000);
    // With that one, as many sessions as one caller may have.
    let _idle: Vec<_> = (0..31).map(|_| UnreadSession::connect(&app, &rude)).collect();
    eventually("calls hang", || {
        (app.call("probe:hanging", json!([])).json().as_u64() > Some(0)).then_some(())
    });

    app.write_note("served");
    assert_eq!(polite.read_note().json(), "served");
    app.deploy_probe();
    app.order("revoke", &["rude"]).ok();
    assert_eq!(app.pid("app"), pid, "the enclave was brought down");
}
