//! The owner's memory of an enclave's grants, so that restoring a backup revives none.

use std::path::PathBuf;

use donjon_home::reserve;
use donjon_protocol::encoding::Stored;
use donjon_protocol::grant::Grant;
use donjon_protocol::identity::Name;
use donjon_protocol::session::Request;
use minicbor::{Decode, Encode};

use super::Enclave;
use crate::record::roster_path;
use crate::{Result, Session};

#[derive(PartialEq, Encode, Decode)]
struct KnownGrants(#[n(0)] Vec<Grant>);

impl Stored for KnownGrants {
    const FORMAT: &'static str = "known grants";
}

impl Enclave {
    fn known_grants_path(&self) -> PathBuf {
        self.home.enclave(&self.name).join("grants")
    }

    pub(super) fn note_grants(&self, session: &mut Session) -> Result<()> {
        let (path, now) = (self.known_grants_path(), KnownGrants(session.grants()?));
        if reserve::load(&path)?.as_ref() != Some(&now) {
            reserve::save(&donjon_home::lock_marks(&self.home)?, &path, &now)?;
        }
        Ok(())
    }

    /// For state that was just restored: revokes or replaces each grant that is not as this
    /// machine last saw it, and names those callers. A replica catches up from its cluster instead.
    pub fn reapply_grants(&self, session: &mut Session) -> Result<Vec<Name>> {
        let known = reserve::load(&self.known_grants_path())?;
        let is_replica = roster_path(&self.home, &self.name).exists();
        let (Some(KnownGrants(known)), false) = (known, is_replica) else { return Ok(Vec::new()) };
        let stale = session.grants()?.into_iter().filter(|grant| !known.contains(grant));
        let callers: Vec<_> = stale.map(|grant| grant.caller).collect();
        // All go first, since a key may since have passed from one caller to another.
        for caller in &callers {
            session.command(Request::Revoke(caller.clone()))?;
        }
        for grant in known.into_iter().filter(|grant| callers.contains(&grant.caller)) {
            session.command(Request::Grant(grant))?;
        }
        self.confirm(session, false)?;
        Ok(callers)
    }
}
