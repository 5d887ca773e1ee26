//! A local caller's calls go straight to the library's process, under the same rules as any other.

use std::time::Duration;

use donjon_protocol::crypto::Secret;
use donjon_protocol::session::{Answer, Request};
use donjon_protocol::value::Value;
use donjon_session::{Caller, Session};
use donjon_tests::{Platform, kill, platform};

use crate::{Rig, assert_fails};

impl Rig {
    fn session_of(&self, caller: &str, permit: &str) -> Session {
        self.line(&format!("grant app {caller} --allow {permit} --out token")).ok();
        let token = std::fs::read_to_string(self.path("token")).unwrap();
        let socket = self.home().join("enclaves/app/socket");
        let session = Caller::with_token(&token).unwrap().at(&socket.to_string_lossy()).connect();
        session.inspect(|it| assert_eq!(it.is_direct(), platform() == Platform::Process)).unwrap()
    }

    /// How often the audit log says that this happened.
    fn audited(&self, caller: &str, verdict: &str, function: &str) -> u64 {
        let log = self.line("audit app").ok();
        let entries = log.lines().map(|line| line.split_whitespace().rev().collect::<Vec<_>>());
        let counts = entries.filter_map(|words| match words[..] {
            [target, "call", count, was, by, ..]
                if (by, was, target) == (caller, verdict, function) =>
            {
                count.strip_suffix('x')?.parse::<u64>().ok()
            }
            _ => None,
        });
        counts.sum()
    }
}

fn add(session: &mut Session) -> donjon_session::Result<Value> {
    session.call("add", vec![1.into(), 2.into()], false).map(|(sum, _)| sum)
}

#[test]
fn every_call_and_refusal_is_in_the_audit_log() {
    let rig = Rig::probing();
    let mut session = rig.session_of("web", "call:add");
    (0..1000).for_each(|_| assert_eq!(add(&mut session).unwrap(), 3.into()));
    assert_fails(session.call("echo", vec![1.into()], false), "no grant covers call:echo");
    assert_eq!(rig.audited("web", "allowed", "add"), 1000);
    assert_eq!(rig.audited("web", "refused", "echo"), 1);

    let mut session = rig.session_of("vandal", "call:*");
    assert_fails(session.call("crash", vec!["null".into()], false), "SIGSEGV");
    assert_eq!(rig.audited("vandal", "allowed", "crash"), 1);
}

#[test]
fn a_revocation_stops_a_caller_that_never_pauses() {
    let rig = Rig::probing();
    let mut session = rig.session_of("web", "call:add");
    let busy = std::thread::spawn(move || {
        loop {
            add(&mut session)?;
        }
    });
    rig.line("revoke app web").ok();
    let at_the_revocation = rig.audited("web", "allowed", "add");
    assert_fails::<()>(busy.join().unwrap(), "revoked");
    assert_eq!(rig.audited("web", "allowed", "add"), at_the_revocation);
}

#[test]
fn what_a_call_wrote_is_sealed_before_its_answer() {
    let rig = Rig::probing();
    for round in 0..5 {
        let (mut session, core) = (rig.session_of("web", "call:*"), rig.pid("app"));
        let text = format!("round-{round}");
        session.call("save", vec!["file".into(), text.as_str().into()], false).unwrap();
        kill(core);
        assert_eq!(rig.line(r#"call app load "file""#).json(), text);
    }
}

#[test]
fn calls_keep_their_order_among_requests_that_only_the_core_takes() {
    let rig = Rig::probing();
    let mut session = rig.session_of("web", "call:*");
    let mut submit = |function: &str, arguments, receipt| {
        let arguments = Value::List(arguments);
        session.submit(Request::Call { function: function.into(), arguments, receipt }).unwrap()
    };
    let ids: Vec<_> = (0..30)
        .map(|number| {
            submit("put", vec!["key".into(), number.into()], number % 3 == 2);
            submit("get", vec!["key".into()], number % 5 == 4)
        })
        .collect();
    for (number, id) in (0..).zip(ids) {
        let mut next = || session.poll(Duration::from_secs(120)).unwrap().unwrap();
        assert_eq!(next().0, id - 1);
        let (answered, Ok(Answer::Returned(value, receipt))) = next() else { panic!("{number}") };
        assert_eq!((answered, value, receipt.is_some()), (id, number.into(), number % 5 == 4));
    }
}

#[test]
fn a_session_that_asks_for_more_sockets_is_ended() {
    let rig = Rig::probing();
    let mut session = rig.session_of("web", "call:add");
    session.submit(Request::Direct(Secret::random().public_key())).unwrap();
    session.await_end();
    assert_eq!(add(&mut rig.session_of("other", "call:add")).unwrap(), 3.into());
}
