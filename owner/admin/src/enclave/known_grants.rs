//! The owner's list of an enclave's grants, kept so that restoring a backup brings no revoked grant
//! back.

use std::path::PathBuf;

use donjon_local_files::{At, reserve};
use donjon_protocol::backup::Summary;
use donjon_protocol::encoding::Stored;
use donjon_protocol::fault::FaultKind;
use donjon_protocol::grant::Grant;
use donjon_protocol::identity::Name;
use donjon_protocol::session::{Request, Status};
use donjon_protocol::state::Mark;
use donjon_session::record::roster_path;
use donjon_session::{Error, Result, Session};
use minicbor::{Decode, Encode};

use super::Enclave;

/// A store forgets a mark after this many boots, each of which writes its root.
const BOOTS_REMEMBERED: u64 = 256;

#[derive(Encode, Decode)]
struct KnownGrants {
    #[n(0)]
    grants: Vec<Grant>,
    /// They were fetched after this mark.
    #[n(1)]
    at: Mark,
}

impl Stored for KnownGrants {
    const FORMAT: &'static str = "known grants";
}

/// The callers that a backup had grants for, and that its owner should hear of.
#[derive(Clone, Default)]
pub struct Restoration {
    /// The callers whose grants were revoked or changed after the backup. The restore has revoked
    /// or changed them again.
    pub undone: Vec<Name>,
    /// The callers whose grants could not be checked, because this machine had no list.
    pub unchecked: Vec<Name>,
}

/// Grants are in the store's root, so they change only when that is written.
fn has_same_root(one: &Mark, other: &Mark) -> bool {
    (one.store, one.boot, one.version) == (other.store, other.boot, other.version)
}

impl Enclave {
    fn known_grants_path(&self) -> PathBuf {
        self.home.enclave(&self.name).join("grants")
    }

    /// While this file exists, the state may hold grants that are not on the list, and have yet to
    /// be revoked.
    fn restoring_path(&self) -> PathBuf {
        self.home.enclave(&self.name).join("restoring")
    }

    /// Updates the list as of the mark in `status`. Gives `false` if another command has seen a
    /// newer root meanwhile.
    pub(super) fn note_grants(&self, session: &mut Session, status: &Status) -> Result<bool> {
        let Status::Open { mark: Some(mark), .. } = status else { return Ok(true) };
        let path = self.known_grants_path();
        if reserve::load(&path)?.is_some_and(|it: KnownGrants| has_same_root(&it.at, mark)) {
            return Ok(true);
        }
        let now = KnownGrants { grants: session.grants()?, at: mark.clone() };
        // The host can hold that answer back while another command revokes.
        let lock = donjon_local_files::lock_marks(&self.home)?;
        match self.mark()? {
            _ if self.restoring_path().exists() => {}
            Some(newest) if has_same_root(&newest, mark) => reserve::save(&lock, &path, &now)?,
            Some(_) => return Ok(false),
            // The enclave has been removed meanwhile.
            None => {}
        }
        Ok(true)
    }

    /// Call this before a backup's mark is kept. After that, nothing else shows that the state
    /// comes from a backup.
    pub(super) fn begin_restoring(&self) -> Result<()> {
        Ok(donjon_local_files::replace(&self.restoring_path(), &[])?)
    }

    /// The grants that restoring a backup would bring into force, and that may have been revoked.
    pub fn revived_by(&self, backup: &Summary) -> Result<Vec<Grant>> {
        let mut grants = backup.grants.clone();
        match self.known_grants_of(&backup.mark)? {
            // The backup is no newer than the list, so the list overrules it, and no grant comes
            // back.
            Some(known) if backup.mark.version <= known.at.version => grants.clear(),
            Some(known) => grants.retain(|grant| !known.grants.contains(grant)),
            None => {}
        }
        Ok(grants)
    }

    /// Gives the list only if it is about the store of `state`, and not about another enclave that
    /// had this name.
    fn known_grants_of(&self, state: &Mark) -> Result<Option<KnownGrants>> {
        let known = reserve::load::<KnownGrants>(&self.known_grants_path())?;
        Ok(known.filter(|known| known.at.store == state.store))
    }

    /// From now on only state that comes from the backup with this mark is accepted.
    pub fn expect_backup(&self, mark: &Mark) -> Result<()> {
        let lock = donjon_local_files::lock_marks(&self.home)?;
        self.begin_restoring()?;
        let foreign = self.known_grants_of(mark)?.is_none().then(|| self.known_grants_path());
        for path in foreign.into_iter().chain([self.audit_mark()]) {
            donjon_local_files::if_present(std::fs::remove_file(&path)).at("remove", path)?;
        }
        self.replace_mark(&lock, mark)
    }

    /// Completes a restore, whichever command began it.
    pub(super) fn finish_restoring(&mut self, session: &mut Session) -> Result<()> {
        let path = self.restoring_path();
        if !path.exists() {
            return Ok(());
        }
        self.log_restore(session)?;
        // A replica catches up from its cluster instead. Nodes share no grants.
        let is_replica = roster_path(&self.home, &self.name).exists()
            && !session.attested().identity.kind.runs_code();
        match reserve::load::<KnownGrants>(&self.known_grants_path())? {
            _ if is_replica => {}
            // Another of the owner's machines may have changed them since the list was made.
            Some(known) if self.has_reached(session, &known.at)? => {}
            Some(known) => self.reapply(session, known)?,
            None => {
                let callers = session.grants()?.into_iter().map(|grant| grant.caller);
                self.restoration.unchecked = callers.collect();
            }
        }
        self.confirm(session, false)?;
        donjon_local_files::if_present(std::fs::remove_file(&path)).at("remove", path)?;
        self.confirm(session, false).map(drop)
    }

    fn has_reached(&self, session: &mut Session, mark: &Mark) -> Result<bool> {
        match self.ask_status(session, Some(mark.clone()), false) {
            Err(Error::Enclave(fault)) if fault.kind == FaultKind::State => Ok(false),
            other => other.map(|_| true),
        }
    }

    /// Revokes or replaces each grant that is not as this machine last saw it.
    fn reapply(&mut self, session: &mut Session, known: KnownGrants) -> Result<()> {
        let KnownGrants { grants: known, at } = known;
        // Grants are given again only if the list is known to be newer than the state.
        let is_newer = self.mark()?.is_some_and(|state| {
            state.store == at.store && state.version < at.version + BOOTS_REMEMBERED
        });
        let stale = session.grants()?.into_iter().filter(|grant| !known.contains(grant));
        let callers: Vec<_> = stale.map(|grant| grant.caller).collect();
        // All stale grants are revoked before any is given again, since a key may have passed from
        // one caller to another.
        for caller in &callers {
            session.command(Request::Revoke(caller.clone()))?;
            self.restoration.undone.push(caller.clone());
        }
        for grant in known.into_iter().filter(|grant| is_newer && callers.contains(&grant.caller)) {
            session.command(Request::Grant(grant))?;
        }
        Ok(())
    }
}
