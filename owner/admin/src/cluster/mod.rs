//! Clusters, whose only writer is their owner: who joins and leaves, and changes to replicas.
//!
//! The owner's machine and every member keep a copy of one ledger. Each command merges the copies
//! that it can reach, records what was changed in each replica, and only then writes to any of
//! them.

mod change;
mod connection;
mod file;
mod history;
mod ledger;
mod membership;
mod records;
mod replicate;
mod sync;

use std::collections::BTreeMap;
use std::time::Duration;

use donjon_local_files::{At, Home, Lock};
use donjon_protocol::cluster::Roster;
use donjon_protocol::crypto::{Secret, Signed};
use donjon_protocol::encoding::Stored;
use donjon_protocol::identity::Name;
use donjon_protocol::sites::Reach;

pub use change::{any_replica, change, propagate, revoke};
use connection::MemberConnection;
use file::LedgerFile;
pub use membership::{Expulsion, expect_backup, expel, join};
pub use records::recover_record;
pub use sync::{MemberList, SyncReport, list_members, sync};

use crate::Enclave;
use donjon_session::record::{load_roster, roster_path};
use donjon_session::{Error, Result, Session};

/// How long a revocation or an expulsion waits for a member before it goes on without that member.
const URGENT_TIMEOUT: Duration = Duration::from_secs(3);

/// The program through which the owner acts.
pub trait ClusterOwner {
    fn home(&self) -> &Home;

    fn enclave(&self, name: &Name) -> Result<Enclave>;

    /// Tells the user of something that happened besides what was asked for.
    fn notice(&self, _text: &str) {}

    /// Gives a tls replica the ports that a configuration needs, if this program can.
    fn allow_ports(&self, _name: &Name, _reach: &Reach) -> Result<()> {
        Ok(())
    }
}

/// The members of the cluster that the owner has put the enclave into. It waits for no lock.
pub fn roster(owner: &dyn ClusterOwner, name: &Name) -> Result<Option<Roster>> {
    let Some((_, known)) = known_roster(owner, name)? else { return Ok(None) };
    let roster = LedgerFile::load(owner.home(), &known)?.ledger.roster;
    Ok(roster.member(name).is_some().then_some(roster))
}

/// [`roster`], if its members are replicas and not nodes.
pub fn replicas(owner: &dyn ClusterOwner, name: &Name) -> Result<Option<Roster>> {
    Ok(roster(owner, name)?.filter(|it| it.members.iter().all(|it| it.credentials.node.is_none())))
}

fn known_roster(owner: &dyn ClusterOwner, name: &Name) -> Result<Option<(Secret, Roster)>> {
    if !roster_path(owner.home(), name).exists() {
        return Ok(None);
    }
    let enclave = owner.enclave(name)?;
    if !enclave.is_owned() {
        return Ok(None);
    }
    let roster = load_roster(owner.home(), name, &enclave.owner())?;
    Ok(roster.map(|roster| (enclave.key().clone(), roster)))
}

/// A machine that was restored from a backup, or has lost files, learns here that its enclave is in
/// a cluster.
pub(crate) fn learn_membership(home: &Home, enclave: &Enclave, session: &Session) -> Result<()> {
    let (name, owner) = (&enclave.name, enclave.owner());
    let Some(signed) = session.roster() else { return Ok(()) };
    let Ok(shown) = signed.verify(&owner) else { return Ok(()) };
    let is_news = load_roster(home, name, &owner)?
        .is_none_or(|known| known.cluster != shown.cluster && known.serial < shown.serial);
    if is_news && LedgerFile::load(home, &shown)?.ledger.roster.member(name).is_some() {
        donjon_local_files::save(&roster_path(home, name), signed)?;
    }
    Ok(())
}

fn lock(home: &Home, name: &str) -> Result<Lock> {
    let folder = home.path().join("clusters");
    donjon_local_files::make_folder(&folder)?;
    Ok(donjon_local_files::lock(&folder.join(name).with_extension("lock"))?)
}

/// A cluster's ledger, locked against other commands, and the members that this command has tried
/// to reach.
struct LockedCluster<'a> {
    owner: &'a dyn ClusterOwner,
    key: Secret,
    /// The member that the owner named.
    named: Name,
    file: LedgerFile,
    connections: Vec<MemberConnection>,
    absent: BTreeMap<Name, Error>,
    _lock: Lock,
}

impl<'a> LockedCluster<'a> {
    fn of(owner: &'a dyn ClusterOwner, name: &Name) -> Result<Option<Self>> {
        let Some((key, roster)) = known_roster(owner, name)? else { return Ok(None) };
        let cluster = Self::with(owner, key, name, &roster)?;
        Ok(cluster.has(name).then_some(cluster))
    }

    fn of_replica(owner: &'a dyn ClusterOwner, name: &Name) -> Result<Option<Self>> {
        let is_node = |it: &Roster| it.members.iter().any(|it| it.credentials.node.is_some());
        match known_roster(owner, name)? {
            Some((_, roster)) if !is_node(&roster) => Self::of(owner, name),
            _ => Ok(None),
        }
    }

    fn with(
        owner: &'a dyn ClusterOwner,
        key: Secret,
        named: &Name,
        roster: &Roster,
    ) -> Result<Self> {
        let lock = lock(owner.home(), &roster.cluster.to_string())?;
        let (file, (connections, absent)) =
            (LedgerFile::load(owner.home(), roster)?, Default::default());
        Ok(Self { owner, key, named: named.clone(), file, connections, absent, _lock: lock })
    }

    fn has(&self, name: &Name) -> bool {
        self.file.ledger.roster.member(name).is_some()
    }

    fn signed_roster(&self) -> Signed<Roster> {
        self.key.sign(&self.file.ledger.roster)
    }

    /// Saves the ledger. It also puts the roster into each member's folder, where callers on this
    /// machine read it, and removes it from the folder of a member that has left.
    fn save(&self) -> Result<()> {
        let (home, LedgerFile { ledger, newcomers, .. }) = (self.owner.home(), &self.file);
        let replace = |path: &std::path::Path, bytes: &[u8]| match std::fs::read(path) {
            Ok(present) if present == bytes => Ok(()),
            _ => donjon_local_files::replace(path, bytes),
        };
        replace(&file::path(home, ledger.roster.cluster), &self.file.to_stored())?;
        let signed = self.signed_roster().to_stored();
        for subject in ledger.history.subjects() {
            let history::ChangeSubject::Member(name) = subject else { continue };
            // This machine may have an unrelated enclave with the same name as a member that it
            // knows only from the ledger.
            let known = load_roster(home, name, &self.key.public_key())?;
            let is_ours = known.is_some_and(|it| it.cluster == ledger.roster.cluster);
            let path = roster_path(home, name);
            match self.has(name) {
                true if is_ours || newcomers.contains(name) => replace(&path, &signed)?,
                false if is_ours => std::fs::remove_file(&path).at("remove", &path)?,
                _ => {}
            }
        }
        Ok(())
    }
}
