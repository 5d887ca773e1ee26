//! A named enclave, as its owner or a caller knows it: whom to expect, and which state.

mod deploy;
mod known_grants;
mod store_key;
mod witness;

use std::path::PathBuf;
use std::time::{Duration, Instant};

pub use deploy::Accepted;
use donjon_channel::Offer;
use donjon_home::{At, Home, Turn};
use donjon_protocol::crypto::{PublicKey, Secret};
use donjon_protocol::evidence::Endorsement;
use donjon_protocol::fault::Fault;
use donjon_protocol::identity::{Name, Unlock};
use donjon_protocol::session::{Request, Status};
pub use known_grants::Restoration;
pub use store_key::MadeOn;

use crate::alarm::Alarm;
use crate::lobby::Lobby;
use crate::record::{Packed, Record, Token};
use crate::{Error, Handshake, Result, Session};

const AUDIT_MARK: &str = "audit-mark";
/// How long an enclave that is restarting is waited for.
pub(crate) const RESTART_PATIENCE: Duration = Duration::from_secs(30);

/// What the owner does about an enclave that is locked.
#[derive(Clone, Copy, PartialEq)]
pub enum Opening {
    Never,
    /// Only if waiting for the owner is what it does at each boot.
    Routine,
    Always,
    /// Also accepts state other than that last seen: a backup, or none.
    Restore(Option<MadeOn>),
}

#[derive(Clone)]
pub struct Enclave {
    home: Home,
    pub name: Name,
    pub record: Record,
    /// The owner's key, or the caller's.
    key: Secret,
    /// Whether sessions on this host offer a ring. That pays for those that last.
    pub switchless: bool,
    /// Whether state from hardware may be unlocked on a platform whose host can read it.
    pub exposes_secrets: bool,
    /// What became of the grants of a backup, once one has been opened.
    pub restoration: Restoration,
    /// Whether to give it up soon, since a replica could serve instead.
    pub(crate) is_one_of_several: bool,
    /// For the handshake, and then for each message.
    step_limit: Option<Duration>,
}

impl Enclave {
    /// `own_key` is asked for this machine's key unless a token holds one.
    pub fn new(
        home: &Home,
        name: &Name,
        record: Record,
        own_key: impl FnOnce() -> Result<Secret>,
    ) -> Result<Self> {
        let key =
            record.token.as_ref().and_then(|token| token.key.clone()).map_or_else(own_key, Ok)?;
        Ok(Self {
            home: home.clone(),
            name: name.clone(),
            record,
            key,
            switchless: false,
            exposes_secrets: false,
            restoration: Restoration::default(),
            is_one_of_several: false,
            step_limit: None,
        })
    }

    /// Gives up on a host that holds any step up for longer than a restart may take.
    pub fn impatient(self) -> Self {
        Self { step_limit: Some(RESTART_PATIENCE), ..self }
    }

    pub fn key(&self) -> &Secret {
        &self.key
    }

    pub fn is_owned(&self) -> bool {
        self.record.token.is_none()
    }

    fn patience(&self) -> Duration {
        if self.is_one_of_several { Duration::ZERO } else { RESTART_PATIENCE }
    }

    pub(crate) fn owner(&self) -> PublicKey {
        self.record.token.as_ref().map_or_else(|| self.key.public_key(), |token| token.owner)
    }

    /// A caller may know an enclave under another name than the one that its owner gave it.
    fn own_name(&self) -> &Name {
        self.record.token.as_ref().map_or(&self.name, |token| &token.enclave)
    }

    pub fn audit_mark(&self) -> PathBuf {
        self.home.enclave(&self.name).join(AUDIT_MARK)
    }

    /// A verified session, whatever the state inside. Also gives the endorsement that it showed.
    pub fn attest(&mut self) -> Result<(Session, Option<Endorsement>)> {
        let (address, deadline) =
            (self.record.address(&self.home, &self.name)?, Instant::now() + self.patience());
        let (handshake, alarm) = loop {
            let socket = match self.is_one_of_several {
                true => address.dial_hastily(),
                false if self.is_owned() => address.dial(),
                false => address.dial_until(deadline),
            };
            // Where shared memory is not to be had, the socket does.
            let ring = (self.switchless && address.is_on_this_host())
                .then(Offer::new)
                .and_then(|it| it.ok());
            let begun = socket.and_then(|socket| {
                let alarm = Alarm::on(&socket, self.step_limit)?;
                let handshake = Alarm::guard(&alarm, || {
                    let socket = Lobby::over(socket).visit(self.owner(), self.own_name())?;
                    Handshake::offering(socket, &self.key, ring)
                })?;
                Ok((handshake, alarm))
            });
            match begun {
                Err(error) if error.is_interruption() && Instant::now() < deadline => {
                    std::thread::sleep(Duration::from_millis(20));
                }
                // No interruption, which the layers above would wait out once more.
                Err(Error::Lost(_)) if !self.is_owned() && !self.is_one_of_several => {
                    let silence = format!("it has not answered in {RESTART_PATIENCE:?}");
                    let cause = std::io::Error::new(std::io::ErrorKind::TimedOut, silence);
                    return Err(Error::Unreachable { address: format!("`{}`", self.name), cause });
                }
                Err(Error::Unreachable { .. }) if matches!(address, crate::Address::Local(_)) => {
                    let kind = self
                        .record
                        .packed
                        .as_ref()
                        .map(|it| it.identity.kind)
                        .or(self.record.token.as_ref().map(|it| it.kind))
                        .map_or("KIND".into(), |kind| kind.to_string());
                    let name = &self.name;
                    return Err(Error::Input(format!(
                        "`{name}` is stopped; `donjon start {kind} --name {name}` resumes it"
                    )));
                }
                other => break other?,
            }
        };
        let shown = &handshake.hello;
        let endorsement =
            shown.endorsement.as_ref().and_then(|signed| signed.verify(&self.owner()).ok());
        let endorsement = endorsement.filter(|endorsement| endorsement.name == *self.own_name());
        let superseded =
            self.record.superseded.as_ref().filter(|it| it.identity == shown.attestation.identity);
        let is_current = superseded.is_none();

        let packed = superseded.or(self.record.packed.as_ref());
        let mut expected = self.record.trust.expectation(packed)?;
        let endorsed =
            packed.is_none().then(|| self.check_endorsement(endorsement.as_ref())).transpose()?;
        if let Some(endorsed) = endorsed {
            expected.measurement = Some(endorsed.measurement.to_vec());
            expected.hardware = endorsed.simulated_host.is_none();
            // The owner has named the host, and it is the one that this program runs on.
            expected
                .simulated_hosts
                .extend(endorsed.simulated_host.filter(|_| address.is_on_this_host()));
        }
        let mut session = handshake.verify(&expected, &self.home.cache("collateral"))?;
        session.alarm = alarm;
        if endorsed.is_some_and(|endorsed| endorsed.simulated_host != session.simulated_host()) {
            return Err(Error::Untrusted("the enclave's owner has not accepted this host".into()));
        }
        if is_current && self.record.superseded.take().is_some() {
            unless_full(self.forget_superseded())?;
        }
        Ok((session, endorsement))
    }

    /// Another command may be changing the record, or have changed it since it was read.
    fn forget_superseded(&self) -> Result<()> {
        let Some(_turn) = Turn::try_take(&self.home, &self.name)? else { return Ok(()) };
        let measurement = |it: &Record| it.packed.as_ref().map(|it| it.measurement.clone());
        match Record::load(&self.home, &self.name)? {
            Some(saved) if measurement(&saved) == measurement(&self.record) => {
                Record { superseded: None, ..saved }.save(&self.home, &self.name)
            }
            _ => Ok(()),
        }
    }

    fn check_endorsement<'a>(&self, shown: Option<&'a Endorsement>) -> Result<&'a Endorsement> {
        let (name, oldest) =
            (&self.name, self.record.token.as_ref().map_or(0, |token| token.serial));
        match shown {
            Some(endorsement) if endorsement.serial >= oldest => Ok(endorsement),
            Some(_) => Err(Error::Untrusted(format!(
                "`{name}` runs a bundle that was replaced before this token was made"
            ))),
            None => Err(Error::Untrusted(format!(
                "the enclave there does not show that {} made it as `{name}`. Either it is locked or \
                 not theirs, or you need its token (--token), or the machine that packed it",
                self.owner()
            ))),
        }
    }

    /// A session that is ready for use. The owner's also checks that the state is not an older
    /// copy, makes the sealed store of a new enclave, and unlocks as `opening` says.
    pub fn open(&mut self, opening: Opening) -> Result<Session> {
        // An enclave that is ending takes no session for as long as its workload may take to stop.
        let packed = self.record.packed.as_ref().filter(|_| self.step_limit.is_none());
        let stopping = packed.map_or(Duration::ZERO, |it| it.identity.limits.time_to_stop());
        let deadline = Instant::now() + self.patience() + stopping;
        loop {
            match self.open_once(opening) {
                Err(error) if error.is_interruption() && Instant::now() < deadline => {
                    std::thread::sleep(Duration::from_millis(20));
                }
                other => return other,
            }
        }
    }

    fn open_once(&mut self, opening: Opening) -> Result<Session> {
        let (mut session, endorsement) = self.attest()?;
        if !self.is_owned() {
            session.open_direct()?;
            return Ok(session);
        }
        let is_restoring = matches!(opening, Opening::Restore(_));
        let seen = if is_restoring { None } else { self.mark()? };
        if seen.is_none() {
            let status = self.ask_status(&mut session, None, false)?;
            // State that no `--restore` would open is refused as such, and leaves no mark.
            let salt = match &status {
                Status::Empty => None,
                Status::Locked { salt, .. } => Some(*salt),
                Status::Open { mark, .. } => mark.as_ref().and_then(|mark| mark.salt),
            };
            self.check_origin(&session, salt, opening)?;
            // State from before an `rm` would bring back its code and its grants.
            let is_new = !is_restoring && self.record.packed.is_some();
            // A store is endorsed before anything is put into it. One that is not has just been
            // made, by another command or by one that was killed.
            let is_used = match status {
                Status::Empty => false,
                Status::Open { .. } => endorsement.is_some(),
                Status::Locked { .. } => true,
            };
            if is_new && is_used && self.mark()?.is_none() {
                let found =
                    "the host has state of another enclave of this name, and this one is new";
                return Err(self.explain(Fault::state(found).into()));
            }
        }
        if is_restoring {
            self.begin_restoring()?;
        }
        let (name, routine) = (&self.name, session.attested().identity.unlock == Unlock::Owner);
        let to_unlock = match self.status(&mut session, seen.clone(), false)? {
            Status::Open { .. } => None,
            Status::Empty if seen.is_some() => {
                return Err(
                    self.explain(Fault::state("the sealed state is missing from the host").into())
                );
            }
            Status::Empty => Some(None),
            Status::Locked { reason, .. }
                if opening == Opening::Never || opening == Opening::Routine && !routine =>
            {
                return Err(Fault::failed(format!(
                    "`{name}` is locked: {reason}; run `donjon unlock {name}`"
                ))
                .into());
            }
            Status::Locked { salt, .. } => Some(Some(salt)),
        };
        if let Some(salt) = to_unlock {
            let unlocking = self.unlocking(&session, salt, seen.clone(), opening)?;
            session
                .command(Request::Unlock(unlocking.into()))
                .map_err(|error| self.explain(error))?;
            self.status(&mut session, seen, false)?;
        }
        if is_restoring {
            donjon_home::if_present(std::fs::remove_file(self.audit_mark()))
                .at("remove", self.audit_mark())?;
        }
        self.finish_restoring(&mut session)?;
        self.endorse(&mut session, endorsement)?;
        unless_full(crate::cluster::learn_membership(&self.home, self, &session))?;
        Ok(session)
    }

    /// For a caller that has been granted `key`, or with `None` a key of its own.
    pub fn token(&self, session: &Session, key: Option<Secret>) -> Token {
        let identity = &session.attested().identity;
        let serial = self.packed_as(session).map_or(0, |packed| packed.serial);
        Token {
            owner: identity.owner,
            enclave: self.name.clone(),
            serial,
            key,
            kind: identity.kind,
        }
    }

    /// What the enclave in `session` was packed as, if that was done here.
    pub fn packed_as(&self, session: &Session) -> Option<&Packed> {
        let mut known = self.record.packed.iter().chain(&self.record.superseded);
        known.find(|packed| *packed.measurement == session.attested().measurement)
    }

    fn endorse(&self, session: &mut Session, shown: Option<Endorsement>) -> Result<()> {
        let Some(Packed { measurement, serial, .. }) = self.packed_as(session).cloned() else {
            return Ok(());
        };
        let wanted = Endorsement {
            name: self.name.clone(),
            measurement,
            simulated_host: session.simulated_host(),
            serial,
        };
        if shown.as_ref() != Some(&wanted) {
            session.command(Request::Endorse(self.key.sign(&wanted)))?;
            self.remember(session, false)?;
        }
        Ok(())
    }
}

/// For what is only noted in passing, which a full disk must not turn into a failure.
fn unless_full(noted: Result<()>) -> Result<()> {
    match noted {
        Err(Error::File(error)) if error.is_disk_full() => Ok(()),
        other => other,
    }
}
