//! Adds an enclave to a cluster, and keeps it up to date with the other members.
//! The replication itself is in [`donjon_admin::cluster`].

use anyhow::{Result, ensure};
use donjon_admin::Enclave;
use donjon_admin::cluster::{self, SyncReport};
use donjon_local_files::Home;
use donjon_protocol::identity::Name;
use donjon_protocol::sites::Reach;
use donjon_session::Error;
use donjon_session::record::Record;

use crate::{Owner, join_target, sites};

impl cluster::ClusterOwner for Owner {
    fn home(&self) -> &Home {
        &self.home
    }

    fn enclave(&self, name: &Name) -> donjon_session::Result<Enclave> {
        Enclave::new(&self.home, name, Record::require(&self.home, name)?, || self.owner_key())
    }

    fn notice(&self, text: &str) {
        self.console.notice(text);
    }

    fn allow_ports(&self, name: &Name, reach: &Reach) -> donjon_session::Result<()> {
        sites::make_room(&self.for_step().impatient(), name, reach, "the configuration")
            .map_err(|error| Error::Input(format!("{error:#}")))
    }
}

/// After an enclave has started or changed: certifies it to the others, and catches it up.
pub fn settle(owner: &Owner, name: &Name) -> Result<()> {
    if let Some(target) = join_target::take_pending(owner, name)? {
        return join(owner, name, &target);
    }
    cluster::sync(owner, name)?.map_or(Ok(()), |report| judge_for(owner, name, report))
}

/// Fails only if `name` itself is behind. Of other members that are, the user is told.
fn judge_for(owner: &Owner, name: &Name, mut report: SyncReport) -> Result<()> {
    let (own, disputes) = (report.missed.remove(name), std::mem::take(&mut report.disputes));
    if let Err(others) = report.into_result("the roster") {
        owner.notice(others.to_string());
    }
    if let Some(error) = own {
        return Err(anyhow::Error::from(error)
            .context(format!("`{name}` is behind; run `donjon sync {name}`")));
    }
    ensure!(disputes.is_empty(), "{}", disputes.join("\n"));
    Ok(())
}

pub fn join(owner: &Owner, name: &Name, target: &str) -> Result<()> {
    let _turn = owner.turn(name)?;
    let kind = owner.enclave(name)?.impatient().attest()?.0.attested().identity.kind;
    let host = join_target::find(owner, target, name, kind)?;
    let report = cluster::join(owner, name, &host, target)?;
    let members = report.members;
    judge_for(owner, name, report)?;
    owner.notice(format!("{name} has joined the cluster of {host}, which has {members} members"));
    Ok(())
}

/// Has `work` change an enclave in its turn, and carries the change to its replicas, if it has any.
pub fn changing<T>(
    owner: &Owner,
    name: &Name,
    work: impl FnOnce(&Owner, &Name) -> Result<T>,
) -> Result<T> {
    let _turn = owner.turn(name)?;
    cluster::change(owner, name, |chosen| match cluster::replicas(owner, name)? {
        Some(_) => work(&owner.impatient(), chosen),
        None => work(owner, chosen),
    })
}
