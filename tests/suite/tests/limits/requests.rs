//! What strangers and callers send to an enclave that has little memory.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use donjon_protocol::crypto::Secret;
use donjon_protocol::encoding::{Deframer, read_frame};
use donjon_protocol::hosting::{MAX_HOST_MESSAGE, Response};
use donjon_protocol::session::Request;
use donjon_protocol::tls::Acceptor;
use donjon_session::host_client::HostClient;
use donjon_session::{Address, Handshake, Session, Value};
use donjon_tests::{Machine, free_port};

/// Of 64M, so that a request may take 16M and hold 1M items.
struct Store {
    owner: Machine,
    caller: Machine,
    address: String,
    pid: u32,
}

impl Store {
    fn start() -> Self {
        let (owner, caller) = (Machine::default(), Machine::default());
        let (address, token) = (format!("127.0.0.1:{}", free_port()), caller.path("token"));
        let start = ["start", "keys", "--name", "keys", "--memory", "64M", "--listen", &address];
        owner.donjon(&start).ok();
        owner.donjon(&["grant", "keys", "caller", "--allow", "sign:*", "--out", &token]).ok();
        let trust = format!("--trust-simulated={}", owner.host_key());
        caller.donjon(&["connect", "keys", &address, "--token", &token, &trust]).ok();
        Self { pid: owner.pid("keys"), owner, caller, address }
    }

    fn session(&self) -> Session {
        self.caller.session_with("keys")
    }

    fn assert_unharmed(&self) {
        assert!(self.session().keys().unwrap().is_empty());
        assert_eq!(self.owner.pid("keys"), self.pid, "it was stopped at its memory limit");
    }
}

/// Each argument takes one byte on the wire, and 24 once it is decoded.
fn crowded(arguments: usize) -> Request {
    let arguments = vec![String::new(); arguments];
    Request::Run { size: 0, arguments, receipt: false, fetch: Vec::new() }
}

#[test]
fn a_request_that_is_too_large_or_too_crowded_is_not_decoded() {
    let store = Store::start();
    let refusal = |request| store.session().command(request).unwrap_err().to_string();
    let crowded = refusal(crowded(4 << 20));
    assert!(crowded.contains("more than 1048576 items"), "{crowded}");
    // The enclave hangs up while this is being sent, so its reason may be lost.
    let large = refusal(Request::Input(vec![0; 60 << 20].into()));
    assert!(large.contains("over the limit") || large.contains("was lost"), "{large}");
    store.assert_unharmed();
}

#[test]
fn a_callers_crowded_requests_are_decoded_in_turn() {
    let (owner, caller) = (Machine::default(), Machine::default());
    let script =
        "return { work = function() local t = os.clock() repeat until os.clock() > t + 2 end }";
    owner.donjon(&["start", "lua", "--name", "app", "--memory", "256M"]).ok();
    owner.donjon(&["deploy", "app", &owner.file("app.lua", script)]).ok();
    let [socket, token] =
        ["callers/socket", "local.token"].map(|it| owner.path("home/enclaves/app/") + it);
    caller.donjon(&["connect", "app", &socket, "--token", &token]).ok();
    let (pid, mut sessions) = (owner.pid("app"), [(); 6].map(|()| caller.session_with("app")));

    // While the script works, calls wait for it. Decoded, each of these takes 64M.
    let (mut owners, function) = (owner.session_with("app"), "work".into());
    owners
        .submit(Request::Call { function, arguments: Value::List(vec![]), receipt: false })
        .unwrap();
    std::thread::scope(|scope| {
        for session in &mut sessions {
            scope.spawn(|| {
                let crowd = Value::List(vec![Value::Null; 2 << 20]);
                let error = session.call("absent", vec![crowd], false).unwrap_err();
                assert!(error.to_string().contains("absent"), "{error}");
            });
        }
    });
    assert_eq!(owner.pid("app"), pid, "it was stopped at its memory limit");
}

#[test]
fn a_header_that_promises_gigabytes_is_answered_alone() {
    let store = Store::start();
    let mut socket = TcpStream::connect(&store.address).unwrap();
    socket.write_all(&[0xff; 4]).unwrap();
    let response = read_frame(&socket, MAX_HOST_MESSAGE).unwrap();
    assert!(matches!(response, Response::Fault(it) if it.message.contains("limit of 16384")));
}

#[test]
fn failed_handshakes_leave_nothing_behind() {
    let store = Store::start();
    let (owner, name) = (store.owner.whoami().parse().unwrap(), "keys".parse().unwrap());
    let address = Address::Local(store.owner.home().join("enclaves/keys"));
    // More than may wait at once. Each is a whole record, with a hello that promises 16M.
    for _ in 0..1500 {
        let mut socket =
            HostClient::connect(&address).unwrap().request_session(owner, &name).unwrap();
        socket.write_all(&[22, 3, 1, 0, 4, 1, 255, 255, 255]).unwrap();
        assert!(socket.read_to_end(&mut Vec::new()).unwrap() < 100, "it is at most an alert");
    }
    store.assert_unharmed();
}

#[test]
fn a_greeting_that_promises_too_much_is_refused_at_its_header() {
    let (near, mut far) = UnixStream::pair().unwrap();
    let host = std::thread::spawn(move || {
        let mut tls = Acceptor::new(&Secret::random()).unwrap().accept().unwrap();
        let (mut received, mut flight) = ([0; 4096], Vec::new());
        while tls.established().is_none() {
            let length = far.read(&mut received).unwrap();
            tls.absorb(&received[..length], &mut Deframer::new(0)).unwrap();
            tls.drain(&mut flight);
            far.write_all(flight.drain(..).as_slice()).unwrap();
        }
        tls.seal_bytes(&(2u32 << 20).to_be_bytes(), &mut flight);
        far.write_all(&flight).unwrap();
    });
    let error = Handshake::begin(OwnedFd::from(near).into(), &Secret::random()).err().unwrap();
    assert!(error.to_string().contains("larger than 1M"), "{error}");
    host.join().unwrap();
}

#[test]
fn grants_and_variables_stop_at_their_limits() {
    let machine = Machine::default();
    let script = machine.file("app.lua", "return {}");
    machine.donjon(&["start", "lua", "--name", "app"]).ok();
    let deploy = |size: usize| {
        let variables = machine.file("env", format!("A={}", "x".repeat(size - 1)));
        machine.donjon(&["deploy", "app", "--env-file", &variables, &script])
    };
    deploy((128 << 10) + 1).fails(1, "larger than 128K");
    deploy(128 << 10).ok();

    let grant = |permits| {
        let permits: Vec<_> = (0..permits).map(|it| format!("--allow=call:f{it}")).collect();
        let start = ["grant", "app", "caller", "--out", "token"].into_iter();
        machine.donjon(&start.chain(permits.iter().map(String::as_str)).collect::<Vec<_>>())
    };
    grant(101).fails(1, "100 permits each");
    grant(100).ok();
}
