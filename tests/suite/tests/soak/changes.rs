//! What an owner changes in an enclave, and the comparison of all that with the model.

use std::collections::BTreeMap;

use donjon_protocol::crypto::{Digest, Secret};
use donjon_protocol::grant::Grant;
use donjon_protocol::identity::Kind;
use donjon_protocol::session::Request;
use donjon_protocol::workload::{Area, Part};
use donjon_session::record::Token;
use donjon_session::{Error, KeyType, Session, Value};
use donjon_tests::Random;

use crate::Result;
use crate::deployables::{SITE_KEY, VERSIONS};
use crate::model::{Model, NewValue, State};
use crate::subject::{NAME, Subject, TRANSPORTS, Transport, count, sign, text_of};
use crate::visitor::{self, Visitor};

/// How many values, keys and guests there are at most, so that the state itself does not grow.
const SLOTS: usize = 6;
/// Mnesia's table or a library's storage, and files; each with the size of its largest value.
const SHELVES: [(&str, usize); 2] = [("stored", 16 << 10), ("file", 64 << 10)];
const CODE: &str = "the code";
const GUEST: &str = "guest";

pub struct Changes<'a> {
    subject: &'a Subject<'a>,
    pub random: Random,
    pub session: Session,
    model: Model,
    /// The last that each guest was given.
    tokens: BTreeMap<String, Token>,
}

impl<'a> Changes<'a> {
    pub fn new(subject: &'a Subject, random: Random) -> Result<Self> {
        let (session, (model, tokens)) =
            (subject.open(None, Transport::Socket)?, Default::default());
        let mut changes = Self { subject, random, session, model, tokens };
        if subject.kind != Kind::Keys {
            changes.deploy()?;
            changes.reconnect()?;
        }
        Ok(changes)
    }

    /// Returns once the workload has booted.
    pub fn reconnect(&mut self) -> Result {
        self.session = self.subject.open(None, *self.random.pick(&TRANSPORTS))?;
        // Sessions open sooner than a tls enclave's ports do.
        self.subject.enclave(None, Transport::Socket)?.remember(&mut self.session, true)?;
        Ok(())
    }

    /// Anything that leaves the enclave running.
    pub fn make_one(&mut self) -> Result {
        let slot = self.random.below(SLOTS);
        match (self.random.below(8), self.subject.kind.runs_code()) {
            (0, _) => self.change_guest(&format!("{GUEST}-{slot}")),
            (_, true) => self.change_value(slot),
            (_, false) => self.change_key(&format!("key-{slot}")),
        }
    }

    fn acknowledge(&mut self) {
        self.model.acknowledge();
        count(&self.subject.tally.changes);
    }

    fn change_value(&mut self, slot: usize) -> Result {
        let (shelf, largest) = *self.random.pick(&SHELVES);
        let name = format!("{shelf}-{slot}");
        if self.random.below(6) == 0 {
            self.model.propose(&name, NewValue::Absent);
            self.subject.call(&mut self.session, "forget", vec![name.as_str().into()])?;
        } else {
            let text = text_of(self.random.below(largest));
            let size = text.len() as u64;
            self.model.propose(&name, NewValue::This(Digest::of(text.as_bytes()).to_string()));
            let arguments = vec![name.as_str().into(), Value::Text(text)];
            self.subject.call(&mut self.session, "keep", arguments)?;
            self.subject.tally.written.fetch_add(size, std::sync::atomic::Ordering::SeqCst);
        }
        self.acknowledge();
        Ok(())
    }

    fn change_key(&mut self, label: &str) -> Result {
        if self.model.get(label).is_some() {
            self.model.propose(label, NewValue::Absent);
            self.session.delete_key(label)?;
            self.acknowledge();
            return Ok(());
        }
        let key_type = match self.random.below(100) {
            0 => KeyType::Rsa(2048),
            _ => *self.random.pick(&[KeyType::P256, KeyType::P384, KeyType::Ed25519]),
        };
        self.model.propose(label, NewValue::Something);
        let key = self.session.generate_key(label, key_type)?;
        self.model.propose(label, NewValue::This(key.fingerprint().to_string()));
        self.acknowledge();
        sign(&mut self.session, &key)
    }

    pub fn grant(&mut self, caller: &str, secret: Secret) -> Result<Token> {
        let permit = if self.subject.kind.runs_code() { "call:*" } else { "sign:site*" };
        let (caller, permits) = (caller.parse()?, vec![permit.parse()?]);
        self.session.command(Request::Grant(Grant {
            caller,
            key: secret.public_key(),
            permits,
        }))?;
        Ok(self.subject.enclave(None, Transport::Socket)?.token(&self.session, Some(secret)))
    }

    fn change_guest(&mut self, guest: &str) -> Result {
        let is_granting = self.model.get(guest).is_none();
        if is_granting {
            let secret = Secret::random();
            self.model.propose(guest, NewValue::This(secret.public_key().to_string()));
            let token = self.grant(guest, secret)?;
            self.tokens.insert(guest.into(), token);
        } else {
            self.model.propose(guest, NewValue::Absent);
            self.session.command(Request::Revoke(guest.parse()?))?;
        }
        self.acknowledge();

        // A grant that a kill cut short gave no token.
        let Some(token) = self.tokens.get(guest).cloned() else { return Ok(()) };
        let session = self.subject.open(Some(token), *self.random.pick(&TRANSPORTS));
        match session.and_then(|mut session| self.subject.use_once(&mut session, 1)) {
            result if is_granting => result,
            Ok(()) => panic!("{guest} was served after its revocation"),
            Err(error) if error.downcast_ref().is_some_and(Error::is_refusal) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// New code, or for a tls enclave another back end.
    pub fn deploy(&mut self) -> Result {
        let (subject, version) = (self.subject, self.random.below(VERSIONS));
        let file = subject.deployables.code(subject.kind, version, subject.site_port);
        self.model.propose(CODE, NewValue::This(version.to_string()));
        subject.donjon(&["deploy", NAME, &file])?;
        self.acknowledge();
        Ok(())
    }

    /// An owner who vanishes during an upload.
    pub fn abandon_deploy(&mut self) -> Result {
        let mut session = self.subject.open(None, Transport::Socket)?;
        session.command(Request::Deploy { size: 1 << 20, plan: None })?;
        let file = Part::File(Area::Given, "abandoned".into());
        session.submit(Request::Parts(vec![file, Part::Data(vec![0; 100_000].into())]))?;
        count(&self.subject.tally.vanished);
        Ok(())
    }

    pub fn compare(&mut self) -> Result {
        let found = self.observe()?;
        self.model.compare(found)?;
        count(&self.subject.tally.comparisons);
        Ok(())
    }

    fn observe(&mut self) -> Result<State> {
        let (subject, session, mut found) = (self.subject, &mut self.session, State::new());
        for grant in session.grants()?.iter().filter(|it| it.caller.as_str().starts_with(GUEST)) {
            found.insert(grant.caller.to_string(), grant.key.to_string());
        }
        if subject.kind == Kind::Tls {
            let mut stream = Visitor::new(subject).connect(&mut self.random)?;
            found.insert(CODE.into(), visitor::get(&mut stream, "version")?);
        }
        if !subject.kind.runs_code() {
            for key in session.keys()?.iter().filter(|key| key.label != SITE_KEY) {
                sign(session, key)?;
                found.insert(key.label.clone(), key.fingerprint().to_string());
            }
            return Ok(found);
        }
        if let Value::Integer(version) = subject.call(session, "version", vec![])? {
            found.insert(CODE.into(), version.to_string());
        }
        for name in
            SHELVES.iter().flat_map(|(it, _)| (0..SLOTS).map(move |slot| format!("{it}-{slot}")))
        {
            match subject.call(session, "recall", vec![name.as_str().into()])? {
                Value::Null => None,
                Value::Text(text) => found.insert(name, Digest::of(text.as_bytes()).to_string()),
                other => panic!("{name} holds {other:?}"),
            };
        }
        Ok(found)
    }
}
