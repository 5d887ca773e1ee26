//! Which store keys the owner gives to which kind of evidence.
//!
//! Whoever has seen a key can read the state under it, and can make up other state. So no key goes
//! to an enclave with stronger evidence than the key was made for, and none goes to one with weaker
//! evidence unless the owner has said so.

use donjon_protocol::crypto::{Nonce, Secret};
use donjon_protocol::fault::Fault;
use donjon_protocol::session::{Request, Unlocking};
use donjon_protocol::state::{Mark, Protection, StoreKey};
use donjon_session::{Error, Result, Session};

use super::{Enclave, Opening};
use crate::exposure;

fn protection(session: &Session) -> Protection {
    session.attested().proof.protection()
}

fn describe(protection: Protection) -> &'static str {
    match protection {
        Protection::Simulated => "on a simulated platform or in debug mode",
        Protection::TestRoot => "under a test root",
        Protection::Hardware => "on hardware",
    }
}

impl Enclave {
    /// The keys that unlock the store under `salt`, or that make a new store if `salt` is `None`.
    pub(super) fn unlocking(
        &self,
        session: &Session,
        salt: Option<Nonce>,
        seen: Option<Mark>,
        opening: Opening,
    ) -> Result<Unlocking> {
        let fresh_salt = protection(session).random_salt();
        if session.attested().identity.pin.is_some() {
            // A pinned enclave takes no key from its owner.
            let fresh = StoreKey { salt: fresh_salt, key: Secret::random() };
            return Ok(Unlocking { current: None, fresh, seen, restored: None, recorded: None });
        }
        self.check_origin(session, salt, opening)?;
        let here = protection(session);
        let is_exposed = salt.is_some_and(|salt| match Protection::of(&salt) {
            Some(origin) => origin > here,
            None if opening == Opening::Restore(Some(MadeOn::Simulated)) => false,
            None => here == Protection::Simulated && self.may_expose(),
        });
        if is_exposed {
            exposure::record(&self.home, &self.name)?;
        }
        let derive = |salt| StoreKey::derive(self.key(), &self.name, salt);
        Ok(Unlocking {
            current: salt.map(|it| derive(it).key),
            fresh: derive(fresh_salt),
            seen,
            restored: None,
            recorded: None,
        })
    }

    /// Has an enclave log that its state was restored. Its store is open, so it ignores the key in
    /// the request.
    pub(super) fn log_restore(&self, session: &mut Session) -> Result<()> {
        let fresh = StoreKey { salt: protection(session).random_salt(), key: Secret::random() };
        let unlocking =
            Unlocking { current: None, fresh, seen: None, restored: Some(true), recorded: None };
        session.command(Request::Unlock(unlocking.into()))
    }

    fn may_expose(&self) -> bool {
        self.exposes_secrets || exposure::is_allowed(&self.home, &self.name)
    }

    /// Fails unless the enclave in `session` may have the store under `salt`, or a new one.
    pub(super) fn check_origin(
        &self,
        session: &Session,
        salt: Option<Nonce>,
        opening: Opening,
    ) -> Result<()> {
        let (name, here) = (&self.name, protection(session));
        if session.attested().identity.pin.is_some() {
            return Ok(());
        }
        if here > Protection::Simulated {
            exposure::check_never(&self.home, name)?;
        }
        let Some(salt) = salt else { return Ok(()) };
        let mark = self.mark()?;
        let is_restoring = matches!(opening, Opening::Restore(_));
        // Only an enclave and its owner know a mark, so made-up state cannot include one. A salt of
        // 0.1.0 does not say where it was made. So a mark of 0.1.0 vouches for such state instead,
        // until a newer image has given a mark.
        let has_early_mark = mark.as_ref().is_some_and(|mark| mark.salt.is_none());
        let is_vouched_for = has_early_mark && (!is_restoring || here == Protection::Simulated);
        let origin = match (Protection::of(&salt), opening) {
            (Some(origin), _) => origin,
            (None, Opening::Restore(Some(MadeOn::Simulated))) => Protection::Simulated,
            (None, Opening::Restore(Some(MadeOn::Hardware))) => here.max(Protection::TestRoot),
            (None, _) if is_vouched_for => here,
            (None, _) => {
                return Err(Error::Untrusted(format!(
                    "the host has state in the form of Donjon 0.1.0, which does not say where it \
                     was made, and which any simulated enclave named `{name}` could have forged; \
                     if you put it there yourself, from your own backup, run \
                     `donjon unlock {name} --restore --made-on hardware` or `--made-on simulated`"
                )));
            }
        };
        let (made, runs) = (describe(origin), describe(here));
        if origin < here {
            return Err(Error::Untrusted(format!(
                "the host has state that was made {made}, where anything could have been put into \
                 it, and `{name}` runs {runs}; have the host put the right sealed folder in place, \
                 or none"
            )));
        }
        if origin > here && !self.may_expose() {
            return Err(Error::Untrusted(format!(
                "the state was made {made}, and `{name}` runs {runs}, where the host could read \
                 it; if you mean that, run `donjon unlock {name} --expose-secrets`"
            )));
        }
        let is_last_seen = mark.is_some_and(|mark| mark.salt.is_none_or(|last| last == salt));
        if origin > here && !is_last_seen && !is_restoring {
            let found = format!("the host asks for the key to other state that was made {made}");
            return Err(self.explain(Fault::state(found).into()));
        }
        Ok(())
    }
}

/// Where the owner says that state of 0.1.0 was made, since its salt does not tell.
#[derive(Clone, Copy, PartialEq)]
pub enum MadeOn {
    Simulated,
    Hardware,
}
