//! A caller, who uses an enclave and changes nothing in it, whatever its owner does meanwhile.

use std::io::Write;
use std::net::TcpStream;
use std::time::Duration;

use donjon_protocol::crypto::Secret;
use donjon_protocol::identity::Kind;
use donjon_protocol::keys::{KeyRequest, Scheme};
use donjon_protocol::session::Request;
use donjon_session::host_client::HostClient;
use donjon_session::record::Token;
use donjon_session::{Address, Error, Handshake, Session, Value};
use donjon_tests::Random;

use crate::Result;
use crate::deployables::SITE_KEY;
use crate::run::Pace;
use crate::subject::{Subject, TRANSPORTS, Transport, count, is_excused, text_of};
use crate::visitor::{Stream, Visitor};

const PAUSE: Duration = Duration::from_millis(300);

pub struct Caller<'a> {
    subject: &'a Subject<'a>,
    token: Token,
    random: Random,
    visitor: Visitor<'a>,
    /// One for each transport, for as long as the enclave lives.
    kept: Vec<Session>,
    kept_alive: Option<Stream>,
}

impl<'a> Caller<'a> {
    pub fn new(subject: &'a Subject, token: Token, random: Random) -> Self {
        let visitor = Visitor::new(subject);
        Self { subject, token, random, visitor, kept: Vec::new(), kept_alive: None }
    }

    pub fn run(mut self, pace: &Pace) -> Result {
        let mut epoch = self.subject.epoch();
        while pace.pause(PAUSE, &mut self.random) {
            if std::mem::replace(&mut epoch, self.subject.epoch()) != epoch {
                (self.kept, self.kept_alive) = Default::default();
            }
            if let Err(error) = self.step() {
                let is_disrupted = epoch % 2 == 1 || self.subject.epoch() != epoch;
                if !(is_disrupted && is_excused(&*error)) {
                    return Err(error);
                }
                (self.kept, self.kept_alive) = Default::default();
            }
        }
        Ok(())
    }

    fn step(&mut self) -> Result {
        let subject = self.subject;
        for transport in &TRANSPORTS[self.kept.len()..] {
            let session = subject.open(Some(self.token.clone()), *transport)?;
            assert_eq!(session.is_switchless(), matches!(transport, Transport::Ring));
            self.kept.push(session);
        }
        if subject.kind == Kind::Tls && self.random.below(4) > 0 {
            return self.visit();
        }
        let kept = &mut self.kept[self.random.below(TRANSPORTS.len())];
        match self.random.below(20) {
            0..=6 => (0..20).try_for_each(|_| subject.use_once(kept, 100)),
            // More than a ring holds.
            7 => subject.use_once(kept, self.random.below(400_000)),
            8..=9 => fail(subject, kept),
            10..=11 => ask_many_at_once(subject, kept),
            12..=15 => subject.use_once(&mut self.fresh()?, 1000),
            _ => self.vanish().map(|()| count(&subject.tally.vanished)),
        }
    }

    fn fresh(&mut self) -> Result<Session> {
        self.subject.open(Some(self.token.clone()), *self.random.pick(&TRANSPORTS))
    }

    fn vanish(&mut self) -> Result {
        let address = format!("127.0.0.1:{}", self.subject.session_port);
        let let_in = || {
            HostClient::connect(&Address::parse(&address))?
                .request_session(self.token.owner, &self.token.enclave)
        };
        match self.random.below(6) {
            // Within the first message to the launcher, and within the first to the enclave.
            0 => TcpStream::connect(&address)?.write_all(&[0, 0, 0, 9, 0x82])?,
            1 => let_in()?.write_all(&[22, 3, 1, 2, 0, 1])?,
            // As a stranger, after the evidence.
            2 => drop(Handshake::begin(let_in()?, &Secret::random())?),
            // With requests under way, and their answers unread.
            _ => {
                let mut session = self.fresh()?;
                for size in [100, 50_000, 0] {
                    session.submit(request(self.subject, size))?;
                }
            }
        }
        Ok(())
    }

    fn visit(&mut self) -> Result {
        let (visitor, random) = (&self.visitor, &mut self.random);
        let kept = match &mut self.kept_alive {
            Some(kept) => kept,
            // Used at once, since the enclave does not wait long for a handshake.
            none => return visitor.browse(none.insert(visitor.connect(random)?)),
        };
        match random.below(4) {
            0 => visitor.browse(kept),
            1 => visitor.vanish(random).map(|()| count(&self.subject.tally.vanished)),
            _ => {
                let mut stream = visitor.connect(random)?;
                visitor.browse(&mut stream)?;
                stream.conn.send_close_notify();
                Ok(stream.flush()?)
            }
        }
    }
}

/// With no size, a call that takes its time.
fn request(subject: &Subject, size: usize) -> Request {
    match (subject.kind.runs_code(), size) {
        (true, 0) => subject.request("linger", vec![]),
        (true, _) => subject.request("echo", vec![Value::Text(text_of(size))]),
        (false, _) => Request::Key(KeyRequest::Sign {
            key: SITE_KEY.into(),
            scheme: Scheme::Ecdsa,
            input: vec![1; 32].into(),
        }),
    }
}

fn ask_many_at_once(subject: &Subject, session: &mut Session) -> Result {
    let asked = (0..8).map(|size| session.submit(request(subject, size)));
    let mut unanswered = asked.collect::<std::result::Result<Vec<_>, _>>()?;
    while !unanswered.is_empty() {
        let (id, answer) = session.poll(Duration::from_secs(120))?.ok_or("no answer came")?;
        answer?;
        unanswered.remove(unanswered.iter().position(|it| *it == id).expect("it was asked"));
        count(&subject.tally.uses);
    }
    Ok(())
}

fn fail(subject: &Subject, session: &mut Session) -> Result {
    let (result, reason) = match subject.kind.runs_code() {
        true => (session.call(&subject.function("fail"), vec![], false).map(drop), "asked_to_fail"),
        false => (session.sign("site-2", Scheme::Ecdsa, &[1; 32]).map(drop), "no key"),
    };
    match result.expect_err("the request cannot succeed") {
        Error::Enclave(fault) if fault.message.contains(reason) => Ok(()),
        other => Err(other.into()),
    }
}
