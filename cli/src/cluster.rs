//! What `--join` names, and what the command says of a cluster. The client library does the work.

use std::fs;

use anyhow::{Result, bail, ensure};
use donjon_admin::Enclave;
use donjon_admin::cluster::{self, Owner, Report};
use donjon_local_files::{At, Home};
use donjon_protocol::encoding::Stored;
use donjon_protocol::identity::{Kind, Name};
use donjon_protocol::sites::Reach;
use donjon_session::host_client::HostClient;
use donjon_session::record::{Place, Record, roster_path};
use donjon_session::{Address, Error, Handshake};
use minicbor::{Decode, Encode};

use crate::commands::site;
use crate::context::Context;
use crate::terminal::notice;

/// In an enclave's folder: whom it joins once it runs.
const PENDING: &str = "join";

impl Owner for Context {
    fn home(&self) -> &Home {
        &self.home
    }

    fn enclave(&self, name: &Name) -> donjon_session::Result<Enclave> {
        Enclave::new(&self.home, name, Record::require(&self.home, name)?, || self.owner_key())
    }

    fn notice(&self, text: &str) {
        notice(text);
    }

    fn make_room(&self, name: &Name, reach: &Reach) -> donjon_session::Result<()> {
        site::make_room(&self.without_json().impatient(), name, reach, "the configuration")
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
pub fn find(context: &Context, target: &str, joiner: &Name, kind: Kind) -> Result<Name> {
    ensure!(
        matches!(kind, Kind::Beam | Kind::Keys | Kind::Tls),
        crate::Usage("only beam, keys and tls enclaves form clusters".into())
    );
    let (mut own, mut there) = (Vec::new(), Vec::new());
    for name in context.home.enclaves()?.into_iter().filter(|name| name != joiner) {
        let Some(Record { packed: Some(packed), place, .. }) = Record::load(&context.home, &name)?
        else {
            continue;
        };
        let is_there = match &place {
            Place::Served(address) | Place::Connected(address) => address == target,
            Place::Local { listen } => listen.as_deref() == Some(target),
            Place::Unknown => false,
        };
        if name.as_str() == target || is_there && packed.identity.kind == kind {
            there.push(name.clone());
        }
        own.push(name);
    }
    let cluster =
        |name: &Name| fs::read(roster_path(&context.home, name)).unwrap_or(name.as_str().into());
    there.dedup_by_key(|name| cluster(name));
    match &there[..] {
        [name] => return Ok(name.clone()),
        [] if target.contains(':') => {}
        [] => bail!("you have no other enclave `{}`", donjon_protocol::text::Escaped(target)),
        [one, other, ..] => bail!("both `{one}` and `{other}` are at {target}; give --join a name"),
    }
    // What it calls itself is only a hint. It is attested by its record afterwards.
    let key = context.owner_key()?;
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
pub fn join_later(context: &Context, name: &Name, target: &str) -> Result<()> {
    Ok(donjon_local_files::save(
        &context.home.enclave(name).join(PENDING),
        &PendingJoin(target.into()),
    )?)
}

/// After an enclave has started or changed: certifies it to the others, and catches it up.
pub fn settle(context: &Context, name: &Name) -> Result<()> {
    let pending = context.home.enclave(name).join(PENDING);
    if let Some(PendingJoin(target)) = donjon_local_files::load(&pending)? {
        fs::remove_file(&pending).at("remove", &pending)?;
        return join(context, name, &target);
    }
    cluster::sync(context, name)?.map_or(Ok(()), |report| judge_for(name, report))
}

/// Only `name` has to be up to date.
fn judge_for(name: &Name, mut report: Report) -> Result<()> {
    let (own, disputes) = (report.missed.remove(name), std::mem::take(&mut report.disputes));
    if let Err(others) = report.into_result("the roster") {
        notice(others.to_string());
    }
    if let Some(error) = own {
        return Err(anyhow::Error::from(error)
            .context(format!("`{name}` is behind; run `donjon sync {name}`")));
    }
    ensure!(disputes.is_empty(), "{}", disputes.join("\n"));
    Ok(())
}

pub fn join(context: &Context, name: &Name, target: &str) -> Result<()> {
    let kind = context.enclave(name)?.impatient().attest()?.0.attested().identity.kind;
    let host = find(context, target, name, kind)?;
    let report = cluster::join(context, name, &host, target)?;
    let members = report.members;
    judge_for(name, report)?;
    notice(format!("{name} has joined the cluster of {host}, which has {members} members"));
    Ok(())
}

/// Has `work` change an enclave in its turn, and carries the change to its replicas, if it has any.
pub fn changing<T>(
    context: &Context,
    name: &Name,
    work: impl FnOnce(&Context, &Name) -> Result<T>,
) -> Result<T> {
    let _turn = context.turn(name)?;
    cluster::change(context, name, |chosen| match cluster::replicas(context, name)? {
        Some(_) => work(&context.impatient(), chosen),
        None => work(context, chosen),
    })
}
