//! Finds the cluster that `--join` names, and remembers it for an enclave that is yet to run.

use std::fs;

use anyhow::{Result, bail, ensure};
use donjon_local_files::At;
use donjon_protocol::encoding::Stored;
use donjon_protocol::identity::{Kind, Name};
use donjon_session::host_client::HostClient;
use donjon_session::record::{Location, Record, roster_path};
use donjon_session::{Address, Error, Handshake};
use minicbor::{Decode, Encode};

use crate::options::LaunchOptions;
use crate::{Owner, UsageError};

/// The file, in an enclave's folder, that says which cluster it joins once it runs.
const PENDING: &str = "join";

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

/// Fails for a `--join` that cannot work, so that nothing is started in vain.
pub fn check(owner: &Owner, name: &Name, launch: &LaunchOptions, kind: Kind) -> Result<()> {
    let Some(target) = &launch.join else { return Ok(()) };
    ensure!(
        launch.pin.is_none(),
        UsageError(
            "a pinned enclave joins no cluster, whose members run code in each other".into()
        )
    );
    find(owner, target, name, kind).map(drop)
}

/// Saves the target of `--join`, if one was given, for [`take_pending`].
pub fn save(owner: &Owner, name: &Name, launch: &LaunchOptions) -> Result<()> {
    let Some(target) = launch.join.clone() else { return Ok(()) };
    Ok(donjon_local_files::save(&owner.home.enclave(name).join(PENDING), &PendingJoin(target))?)
}

pub fn take_pending(owner: &Owner, name: &Name) -> Result<Option<String>> {
    let path = owner.home.enclave(name).join(PENDING);
    let Some(PendingJoin(target)) = donjon_local_files::load(&path)? else { return Ok(None) };
    fs::remove_file(&path).at("remove", &path)?;
    Ok(Some(target))
}
