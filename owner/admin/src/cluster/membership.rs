//! Who joins a cluster, and who leaves it.

use std::sync::mpsc;

use donjon_protocol::cluster::{Item, MAX_MEMBERS, Member, Roster};
use donjon_protocol::crypto::Nonce;
use donjon_protocol::identity::Name;
use donjon_protocol::session::Request;
use donjon_session::{Error, Result};

use super::history::{ChangeSubject, PRESENT};
use super::ledger::{Ledger, Wanted, subject_of, versions};
use super::{ClusterOwner, LockedCluster, MemberConnection, SyncReport, URGENT_TIMEOUT};
use crate::local_token;

/// Adds `name` to the cluster of `host`, which is founded if need be. `reached_at` is what the owner
/// called the host.
pub fn join(
    owner: &dyn ClusterOwner,
    name: &Name,
    host: &Name,
    reached_at: &str,
) -> Result<SyncReport> {
    // Without this lock, two commands that join the same lone enclave would each found a cluster.
    let _one_at_a_time = super::lock(owner.home(), "join")?;
    let mut joiner = MemberConnection::open(owner.enclave(name)?)?;
    let mut cluster = match LockedCluster::of(owner, name)? {
        Some(cluster) => cluster,
        None => cluster_around(owner, host, reached_at)?,
    };
    // A new cluster is not saved yet, so that nothing is left of it if the joiner does not fit.
    let is_founded = !cluster.connections.is_empty();
    if !is_founded {
        joiner.recall(&cluster.file.ledger)?;
        joiner.merge_into(&mut cluster.file.ledger);
        cluster.connect_all(&|_| Ok(()))?;
    }
    if !cluster.has(host) {
        return Err(Error::Input(match cluster.has(name) {
            true => format!("`{name}` is in another cluster; first run `donjon expel {name}`"),
            false => format!("`{name}` or `{host}` has left its cluster; repeat the command"),
        }));
    }
    if cluster.connections.iter().any(|connection| connection.name() == name) {
        return cluster.finish();
    }
    let kind = joiner.session.attested().identity.kind;
    let seen =
        cluster.connections.first().map(|connection| connection.session.attested().identity.kind);
    let packed = owner.enclave(host)?.record.packed.as_ref().map(|packed| packed.identity.kind);
    if let Some(other) = packed.or(seen).filter(|other| *other != kind) {
        return Err(Error::Input(format!(
            "`{host}` is a {other} enclave, and `{name}` a {kind} enclave"
        )));
    }
    let member = joiner.enrol(owner.home(), &[])?;
    check_fit(&cluster.file.ledger, &member)?;
    if !kind.runs_code() {
        if !is_founded {
            cluster.catch_up()?;
        }
        check_keys(&cluster.file.ledger, &mut joiner)?;
        share_local_token(owner, host, &joiner)?;
    }
    // If the joiner was a member before, the new roster needs a higher serial than the one that it
    // still has.
    let earlier = joiner.shown_roster().map_or(0, |roster| roster.serial);
    cluster.file.ledger.history.clock = cluster.file.ledger.history.clock.max(earlier);
    cluster.file.ledger.admit(member);
    cluster.file.newcomers.insert(name.clone());
    cluster.absent.remove(name);
    cluster.connections.push(joiner);
    cluster.save()?;
    cluster.finish()
}

fn cluster_around<'a>(
    owner: &'a dyn ClusterOwner,
    host: &Name,
    reached_at: &str,
) -> Result<LockedCluster<'a>> {
    if let Some(cluster) = LockedCluster::of(owner, host)? {
        return Ok(cluster);
    }
    // The session may show that the enclave is in a cluster after all.
    let mut founder = MemberConnection::open(owner.enclave(host)?)?;
    if let Some(cluster) = LockedCluster::of(owner, host)? {
        return Ok(cluster);
    }
    let roster = Roster { cluster: Nonce::random(), serial: 0, members: Vec::new() };
    let mut cluster = LockedCluster::with(owner, founder.enclave.key().clone(), host, &roster)?;
    let ledger = &mut cluster.file.ledger;
    ledger.admit(founder.enrol(owner.home(), &[reached_at.into()])?);
    if ledger.holds_keys() {
        founder.take_inventory(&Wanted::new())?;
    }
    for (item, held) in &founder.holds {
        if let Item::Key(label) = item {
            ledger.history.record(ChangeSubject::Key(label.clone(), held.fingerprint), PRESENT);
        }
        ledger.history.record(subject_of(item, held), Some(held.digest));
    }
    cluster.file.newcomers.insert(host.clone());
    cluster.connections.push(founder);
    Ok(cluster)
}

fn check_fit(ledger: &Ledger, member: &Member) -> Result<()> {
    let name = &member.name;
    let members = Vec::from_iter(ledger.roster.members.iter().filter(|it| it.name != *name));
    if members.len() >= MAX_MEMBERS {
        return Err(Error::Input(format!("a cluster may have {MAX_MEMBERS} members")));
    }
    if members.iter().any(|it| it.simulated_host.is_some() != member.simulated_host.is_some()) {
        return Err(Error::Untrusted(
            "simulated enclaves and hardware ones cannot share a cluster: each has all its secrets"
                .into(),
        ));
    }
    let node = &member.credentials.node;
    if let Some(twin) = members.iter().find(|it| node.is_some() && it.credentials.node == *node) {
        return Err(Error::Input(format!(
            "the nodes of `{name}` and `{}` have one name; start `{name}` afresh with --join, and \
             deploy to it after that",
            twin.name
        )));
    }
    Ok(())
}

/// Fails if joining would make the joiner lose one of its keys.
fn check_keys(ledger: &Ledger, joiner: &mut MemberConnection) -> Result<()> {
    let wanted = ledger.wanted();
    joiner.take_inventory(&wanted)?;
    for (item, held) in &joiner.holds {
        let Item::Key(label) = item else { continue };
        if ledger.history.is_removed(&ChangeSubject::Key(label.clone(), held.fingerprint))
            || versions(&wanted, item).iter().any(|it| it.fingerprint != held.fingerprint)
        {
            return Err(Error::Input(format!(
                "{item} of `{}` is not the cluster's; delete it, or join another enclave",
                joiner.name()
            )));
        }
    }
    Ok(())
}

/// The joiner gets the cluster's grants, and so its local programs need the cluster's token.
fn share_local_token(
    owner: &dyn ClusterOwner,
    host: &Name,
    joiner: &MemberConnection,
) -> Result<()> {
    let Some(token) = local_token::read(owner.home(), host) else { return Ok(()) };
    let own = joiner.enclave.token(&joiner.session, token.key).to_text();
    Ok(donjon_local_files::replace(
        &local_token::path(owner.home(), joiner.name()),
        own.as_bytes(),
    )?)
}

/// Call this before a member's state is accepted from a backup, so that what the backup lacks does
/// not count as removed.
pub fn expect_backup(owner: &dyn ClusterOwner, name: &Name) -> Result<()> {
    let Some(mut cluster) = LockedCluster::of(owner, name)? else { return Ok(()) };
    cluster.file.newcomers.insert(name.clone());
    cluster.save()
}

pub struct Expulsion {
    /// The report on the members that stay.
    pub report: SyncReport,
    /// Whether the expelled member is a replica that was reached, and has had its callers' grants
    /// revoked.
    pub refuses_callers: bool,
}

/// Removes `name` from its cluster. The other members refuse it at once, and it is told if it can
/// be reached. Gives `None` if it is in no cluster.
pub fn expel(owner: &dyn ClusterOwner, name: &Name) -> Result<Option<Expulsion>> {
    let Some(mut cluster) = LockedCluster::of(owner, name)? else { return Ok(None) };
    let holds_keys = cluster.file.ledger.holds_keys();
    cluster.file.ledger.remove_member(name);
    cluster.save()?;
    // The leaver is told first. If one node dropped it before the others did, the leaver would
    // report that loss to them, and Erlang's `global` would have them drop that node too.
    let (leaver, ledger) = (owner.enclave(name)?, cluster.file.ledger.clone());
    let ((told, heard), (own_name, own_ledger)) = (mpsc::channel(), (name.clone(), ledger.clone()));
    std::thread::spawn(move || {
        let connection = MemberConnection::open(leaver).and_then(|mut connection| {
            connection.recall(&own_ledger)?;
            tell_of_expulsion(&mut connection, own_ledger, &own_name).map(|()| connection)
        });
        let _ = told.send(connection);
    });
    // The leaver's host must not be able to delay the expulsion.
    let leaver = heard.recv_timeout(URGENT_TIMEOUT);
    // The leaver may be the only one to know of a revocation, or of another member.
    leaver.iter().flatten().for_each(|connection| connection.merge_into(&mut cluster.file.ledger));
    cluster.file.ledger.remove_member(name);
    cluster.connect_all(&|connection| tell_of_expulsion(connection, ledger.clone(), name))?;
    // Each member has just been given a roster of its own, so the final roster needs a higher
    // serial.
    cluster.file.ledger.remove_member(name);
    let report = cluster.finish()?;
    // If the last member leaves, it is the key store itself, and only stops being a cluster. Its
    // callers keep their grants.
    let has_successor = holds_keys && report.members > 0;
    drop(cluster);
    let leaver =
        leaver.or_else(|_| heard.recv_timeout(URGENT_TIMEOUT)).into_iter().flatten().next();
    let was_member = |connection: &MemberConnection| {
        let shown = connection.shown_roster();
        shown.is_some_and(|it| it.cluster == ledger.roster.cluster && it.member(name).is_some())
    };
    let leaver = leaver.filter(|connection| has_successor && was_member(connection));
    let refuses_callers =
        leaver.is_some_and(|mut connection| revoke_callers(&mut connection).is_ok());
    Ok(Some(Expulsion { report, refuses_callers }))
}

/// Later revocations will not reach an expelled replica, so the cluster's tokens must stop working
/// there.
fn revoke_callers(connection: &mut MemberConnection) -> Result<()> {
    let callers = connection.session.grants()?.into_iter().map(|grant| grant.caller);
    for caller in callers.filter(|it| it.as_str() != local_token::CALLER) {
        connection.session.command(Request::Revoke(caller))?;
    }
    connection.confirm()
}

/// The member may know of other expulsions, which the new roster must not undo.
fn tell_of_expulsion(
    connection: &mut MemberConnection,
    mut ledger: Ledger,
    name: &Name,
) -> Result<()> {
    connection.merge_into(&mut ledger);
    if ledger.joined(name).is_some() {
        ledger.remove_member(name);
    }
    if connection.shown_roster().is_some_and(|shown| shown.cluster != ledger.roster.cluster) {
        return Ok(());
    }
    connection.send_roster(connection.enclave.key().sign(&ledger.roster)).map(drop)
}
