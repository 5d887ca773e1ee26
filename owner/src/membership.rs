//! Finds the cluster that `--join` names, and keeps an enclave up to date with its cluster.
//! The replication itself is in [`donjon_admin::cluster`].

use std::fs;

use anyhow::{Result, bail, ensure};
use donjon_admin::Enclave;
use donjon_admin::cluster::{self, SyncReport};
use donjon_local_files::{At, Home};
use donjon_protocol::encoding::Stored;
use donjon_protocol::identity::{Kind, Name};
use donjon_protocol::sites::Reach;
use donjon_session::host_client::HostClient;
use donjon_session::record::{Location, Record, roster_path};
use donjon_session::{Address, Error, Handshake};
use minicbor::{Decode, Encode};

use crate::{Owner, UsageError, sites};

/// The file, in an enclave's folder, that says which cluster it joins once it runs.
const PENDING: &str = "join";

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

/// What `--join` named.
#[derive(Encode, Decode)]
struct PendingJoin(#[n(0)] String);

impl Stored for PendingJoin {
    const FORMAT: &'static str = "pending join";
}

/// The owner's own enclave that `target` means: its name, or its address.
pub fn find(owner: &Owner, target: &str, joiner: &Name, kind: Kind) -> Result<Name> {
    ensure!(
        matches!(kind, Kind::Beam | Kind::Keys | Kind::Tls),
        UsageError("only beam, keys and tls enclaves form clusters".into())
    );
    let (mut own, mut there) = (Vec::new(), Vec::new());
    for name in owner.home.enclaves()?.into_iter().filter(|name| name != joiner) {
        let Some(Record { packed: Some(packed), place, .. }) = Record::load(&owner.home, &name)?
        else {
            continue;
        };
        let is_there = match &place {
            Location::Served(address) | Location::Connected(address) => address == target,
            Location::Local { listen } => listen.as_deref() == Some(target),
            Location::Unknown => false,
        };
        if name.as_str() == target || is_there && packed.identity.kind == kind {
            there.push(name.clone());
        }
        own.push(name);
    }
    let cluster =
        |name: &Name| fs::read(roster_path(&owner.home, name)).unwrap_or(name.as_str().into());
    there.dedup_by_key(|name| cluster(name));
    match &there[..] {
        [name] => return Ok(name.clone()),
        [] if target.contains(':') => {}
        [] => bail!("you have no other enclave `{}`", donjon_protocol::text::Escaped(target)),
        [one, other, ..] => bail!("both `{one}` and `{other}` are at {target}; give --join a name"),
    }
    // What it calls itself is only a hint. It is attested by its record afterwards.
    let key = owner.owner_key()?;
    let socket =
        HostClient::connect(&Address::parse(target))?.request_session(key.public_key(), joiner)?;
    let shown = Handshake::begin(socket, &key)?.hello.attestation.identity;
    let name = shown.name.filter(|name| shown.owner == key.public_key() && own.contains(name));
    Ok(name.ok_or(Error::Untrusted(format!(
        "the enclave at {target} is not one that you made on this machine; only its owner can add \
         to its cluster"
    )))?)
}

/// For `--join` on an enclave that is yet to run: [`settle`] does the rest.
pub fn join_later(owner: &Owner, name: &Name, target: &str) -> Result<()> {
    Ok(donjon_local_files::save(
        &owner.home.enclave(name).join(PENDING),
        &PendingJoin(target.into()),
    )?)
}

/// After an enclave has started or changed: certifies it to the others, and catches it up.
pub fn settle(owner: &Owner, name: &Name) -> Result<()> {
    let pending = owner.home.enclave(name).join(PENDING);
    if let Some(PendingJoin(target)) = donjon_local_files::load(&pending)? {
        fs::remove_file(&pending).at("remove", &pending)?;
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
    let host = find(owner, target, name, kind)?;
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
