//! Makes a change in one replica, and carries it to the rest.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc;

use donjon_protocol::cluster::Item;
use donjon_protocol::fault::Fault;
use donjon_protocol::identity::Name;
use donjon_protocol::session::Request;
use donjon_session::{Error, Result, Session};

use super::history::ChangeSubject;
use super::{ClusterOwner, LockedCluster, MemberConnection, URGENT_TIMEOUT};
use crate::{Enclave, Opening};

/// A session with `name`, or if it is a replica that does not answer, with another that does.
pub fn any_replica(owner: &dyn ClusterOwner, name: &Name) -> Result<Session> {
    let members = super::roster(owner, name)?.map_or(Vec::new(), |roster| roster.members);
    let replicas = Vec::from_iter(members.iter().filter(|it| it.credentials.node.is_none()));
    if replicas.is_empty() {
        return owner.enclave(name)?.open(Opening::Never);
    }
    let open = |name| owner.enclave(name).map(Enclave::impatient)?.open(Opening::Never);
    open(name).or_else(|error| {
        replicas
            .iter()
            .filter(|it| it.name != *name)
            .flat_map(|it| open(&it.name))
            .next()
            .ok_or(error)
    })
}

/// Has `work` change one enclave, and then carries the change to the enclave's replicas, if it has
/// any. If the enclave `name` is down, `work` is given the name of another replica. Other commands
/// wait while `work` runs, so its sessions with replicas must be [`Enclave::impatient`].
pub fn change<T, E: From<Error>>(
    owner: &dyn ClusterOwner,
    name: &Name,
    work: impl FnOnce(&Name) -> std::result::Result<T, E>,
) -> std::result::Result<T, E> {
    let Some(mut cluster) = LockedCluster::of_replica(owner, name)? else {
        // The session that `work` opens may show that the enclave is a replica after all.
        return work(name).and_then(|value| Ok(propagate(owner, name).map(|()| value)?));
    };
    // The change must be made to what is there now, and not to an older copy.
    cluster.connect_all(&|_| Ok(()))?;
    cluster.catch_up()?;
    let result = work(&cluster.choose()?);
    match (result, cluster.finish()?.into_result("the change")) {
        (Err(error), Err(missed)) => {
            owner.notice(&missed.to_string());
            Err(error)
        }
        (result, replicated) => result.and_then(|value| Ok(replicated.map(|()| value)?)),
    }
}

/// Carries what has been changed in an enclave to its replicas, if it has any.
pub fn propagate(owner: &dyn ClusterOwner, name: &Name) -> Result<()> {
    let Some(mut cluster) = LockedCluster::of_replica(owner, name)? else { return Ok(()) };
    cluster.connect_all(&|_| Ok(()))?;
    cluster.finish()?.into_result("the change")
}

/// Revokes a grant in all replicas in parallel, since the host of any one of them may be hostile
/// and try to delay the revocation.
pub fn revoke(owner: &dyn ClusterOwner, name: &Name, caller: &Name) -> Result<()> {
    let (was_held, (running, ended)) = (&AtomicBool::new(false), mpsc::channel::<()>());
    let roster = super::replicas(owner, name)?;
    // Another command may hold the cluster's lock, and be waiting for one replica's host. What
    // fails here is tried again under the lock, and reported there.
    std::thread::scope(|scope| {
        for (id, member) in roster.iter().flat_map(|it| it.members.iter().map(|m| (it.cluster, m)))
        {
            let (enclave, running) = (owner.enclave(&member.name), running.clone());
            scope.spawn(move || {
                if let Ok(mut connection) = enclave.and_then(MemberConnection::open)
                    && connection.shown_roster().is_some_and(|it| it.cluster == id)
                {
                    let _ = revoke_in(&mut connection, caller, was_held);
                }
                drop(running);
            });
        }
        drop(running);
        let _ = ended.recv_timeout(URGENT_TIMEOUT);
        revoke_and_record(owner, name, caller, was_held)
    })
}

fn revoke_in(
    connection: &mut MemberConnection,
    caller: &Name,
    was_held: &AtomicBool,
) -> Result<()> {
    if !connection.session.grants()?.iter().any(|grant| grant.caller == *caller) {
        return Ok(());
    }
    was_held.store(true, Relaxed);
    connection.session.command(Request::Revoke(caller.clone()))?;
    connection.confirm()
}

fn revoke_and_record(
    owner: &dyn ClusterOwner,
    name: &Name,
    caller: &Name,
    is_known: &AtomicBool,
) -> Result<()> {
    let mut cluster = LockedCluster::of_replica(owner, name)?;
    if cluster.is_none() {
        let mut enclave = owner.enclave(name)?;
        let mut session = enclave.open(Opening::Never)?;
        cluster = LockedCluster::of_replica(owner, name)?;
        if cluster.is_none() {
            let revoked = session.command(Request::Revoke(caller.clone()));
            // Also when there is no such grant: an earlier try may have got this far and no further.
            let confirmed = enclave.confirm(&mut session, false);
            return revoked.and(confirmed).map(drop);
        }
    }
    cluster.map_or(Ok(()), |cluster| revoke_everywhere(cluster, caller, is_known))
}

fn revoke_everywhere(
    mut cluster: LockedCluster,
    caller: &Name,
    is_known: &AtomicBool,
) -> Result<()> {
    let subject = ChangeSubject::Grant(caller.clone());
    is_known.fetch_or(cluster.file.ledger.history.get(&subject).is_some(), Relaxed);
    cluster.file.ledger.history.record(subject.clone(), None);
    // A full disk here must not keep the revocation from the replicas. A later save reports it.
    let _ = cluster.save();
    cluster.connect_all(&|connection| {
        let kept = connection.kept.as_ref().and_then(|it| it.ledger.history.get(&subject));
        is_known.fetch_or(kept.is_some(), Relaxed);
        revoke_in(connection, caller, is_known)
    })?;
    let is_mistaken = !is_known.load(Relaxed) && cluster.absent.is_empty();
    match is_mistaken {
        true => cluster.file.ledger.history.forget(&subject),
        // Recorded again, so that the revocation also replaces grants that were only just learnt
        // from the replicas.
        false => cluster.file.ledger.history.record(subject, None),
    }
    let mut report = cluster.finish()?;
    for connection in &mut cluster.connections {
        let name = connection.name().clone();
        if let Some(error) = report.missed.get(&name)
            && !connection.holds.contains_key(&Item::Grant(caller.clone()))
            && connection.confirm().is_ok()
        {
            cluster.owner.notice(&format!(
                "`{name}` refuses `{caller}` too, but is behind in the rest until \
                 `donjon sync {name}`: {error}"
            ));
            report.missed.remove(&name);
        }
    }
    report.into_result("the revocation")?;
    if is_mistaken {
        let advice = "`donjon grants` lists them";
        return Err(
            Fault::failed(format!("no replica has a grant for `{caller}`; {advice}")).into()
        );
    }
    Ok(())
}

impl LockedCluster<'_> {
    /// The replica in which to make a change.
    fn choose(&mut self) -> Result<Name> {
        let name = self.named.clone();
        if !self.has(&name) {
            let advice = "repeat the command to change it alone";
            return Err(Error::Input(format!("`{name}` is no longer in that cluster; {advice}")));
        }
        // A change is found by comparison with the replica's own copy of the ledger.
        let wanted = self.file.ledger.wanted();
        let is_ready = |connection: &&MemberConnection| {
            connection.kept.as_ref().is_some_and(|it| it.ledger.wanted() == wanted)
        };
        let ready =
            Vec::from_iter(self.connections.iter().filter(is_ready).map(MemberConnection::name));
        match ready.first() {
            _ if ready.contains(&&name) => Ok(name),
            // Another replica will do only if no label is disputed. Otherwise it matters in which
            // replica a key is deleted.
            Some(&other) if self.disputes().is_empty() => Ok(other.clone()),
            _ => {
                let connection = self.connections.iter_mut().find(|it| *it.name() == name);
                let failure =
                    connection.and_then(|it| it.failure.take()).or(self.absent.remove(&name));
                Err(failure.unwrap_or_else(Error::unexpected))
            }
        }
    }
}
