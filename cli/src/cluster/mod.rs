//! Clusters, whose only writer is their owner: who joins and leaves, and changes to replicas.

mod change;
mod ledger;
mod sync;
mod visit;

use std::fs;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use donjon_client::lobby::Lobby;
use donjon_client::record::{Place, Record, roster_path};
use donjon_client::{Address, Error, Handshake, local_token};
use donjon_home::At;
use donjon_protocol::cluster::{Item, MAX_MEMBERS, Member};
use donjon_protocol::encoding::Stored;
use donjon_protocol::identity::{Kind, Name};
use minicbor::{Decode, Encode};

pub use change::{any_replica, changing, changing_keys, revoke};
pub use ledger::Cluster;
use visit::Visit;

use crate::context::Context;
use crate::terminal::notice;

/// In an enclave's folder: whom it joins once it runs.
const PENDING: &str = "join";
/// How long an enclave that is expelled is waited for.
const HEAD_START: Duration = Duration::from_secs(3);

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
    let socket = Lobby::enter(&Address::parse(target))?.visit(key.public_key(), joiner)?;
    let shown = Handshake::begin(socket, &key)?.hello.attestation.identity;
    let name = shown.name.filter(|name| shown.owner == key.public_key() && own.contains(name));
    Ok(name.ok_or(Error::Untrusted(format!(
        "the enclave at {target} is not one that you made on this machine; only its owner can add \
         to its cluster"
    )))?)
}

/// For `--join` on an enclave that is yet to run: [`settle`] does the rest.
pub fn join_later(context: &Context, name: &Name, target: &str) -> Result<()> {
    Ok(donjon_home::save(&context.home.enclave(name).join(PENDING), &PendingJoin(target.into()))?)
}

/// After an enclave has started or changed: certifies it to the others, and catches it up.
pub fn settle(context: &Context, name: &Name) -> Result<()> {
    let pending = context.home.enclave(name).join(PENDING);
    if let Some(PendingJoin(target)) = donjon_home::load(&pending)? {
        fs::remove_file(&pending).at("remove", &pending)?;
        return join(context, name, &target);
    }
    Cluster::of(context, name)?.map_or(Ok(()), |mut cluster| sync_for(&mut cluster, name))
}

/// Only `name` has to be reached.
fn sync_for(cluster: &mut Cluster, name: &Name) -> Result<()> {
    let mut missed = cluster.sync()?;
    let own = missed.0.remove(name);
    if let Err(others) = missed.into_result("the roster") {
        notice(others.to_string());
    }
    own.map_or(Ok(()), |error| {
        Err(error.context(format!("`{name}` is behind; run `donjon sync {name}`")))
    })
}

pub fn join(context: &Context, name: &Name, target: &str) -> Result<()> {
    let mut joiner = Visit::open(context, name)?;
    let kind = joiner.session.attested().identity.kind;
    let host = find(context, target, name, kind)?;
    if let Some(mut cluster) = Cluster::of(context, name)? {
        ensure!(
            cluster.names().contains(&host),
            "`{name}` is in another cluster; first run `donjon expel {name}`"
        );
        return sync_for(&mut cluster, name);
    }
    let mut cluster = match Cluster::of(context, &host)? {
        Some(cluster) => cluster,
        None => found(context, &host, target)?,
    };
    let other = cluster.ledger.kind;
    ensure!(other == kind, "`{host}` is a {other} enclave, and `{name}` a {kind} enclave");
    let member = joiner.enrol(context, &[])?;
    check_fit(&cluster, &member, &mut joiner)?;
    cluster.enter(member);
    cluster.save()?;
    if cluster.holds_keys() {
        share_local_token(context, &host, &joiner)?;
    }
    sync_for(&mut cluster, name)?;
    notice(format!(
        "{name} has joined the cluster of {host}, which has {} members",
        cluster.names().len()
    ));
    Ok(())
}

fn found<'a>(context: &'a Context, name: &Name, reached_at: &str) -> Result<Cluster<'a>> {
    let mut founder = Visit::open(context, name)?;
    let mut cluster = Cluster::new(context, founder.session.attested().identity.kind)?;
    cluster.enter(founder.enrol(context, &[reached_at.into()])?);
    if cluster.holds_keys() {
        cluster.note(&Default::default(), &founder.inventory()?);
    }
    Ok(cluster)
}

fn check_fit(cluster: &Cluster, member: &Member, joiner: &mut Visit) -> Result<()> {
    let (name, members) = (&member.name, &cluster.ledger.roster.members);
    ensure!(members.len() < MAX_MEMBERS, "a cluster may have {MAX_MEMBERS} members");
    if members.iter().any(|it| it.simulated_host.is_some() != member.simulated_host.is_some()) {
        bail!(Error::Untrusted(
            "simulated enclaves and hardware ones cannot share a cluster: each has all its secrets"
                .into()
        ));
    }
    let node = &member.credentials.node;
    if let Some(twin) = members.iter().find(|it| node.is_some() && it.credentials.node == *node) {
        bail!(
            "the nodes of `{name}` and `{}` have one name; start `{name}` afresh with --join, and \
             deploy to it after that",
            twin.name
        );
    }
    let holds = if cluster.holds_keys() { joiner.inventory()? } else { Default::default() };
    for (item, digest) in holds.iter().filter(|(item, _)| matches!(item, Item::Key(_))) {
        ensure!(
            cluster.ledger.wanted.get(item).is_none_or(|wanted| *wanted == Some(*digest)),
            "{item} of `{name}` is not the cluster's; delete it, or join another enclave"
        );
    }
    Ok(())
}

/// The joiner gets the cluster's grants, and so its local programs need the cluster's token.
fn share_local_token(context: &Context, host: &Name, joiner: &Visit) -> Result<()> {
    let Some(token) = local_token::read(&context.home, host) else { return Ok(()) };
    let own = joiner.enclave.token(&joiner.session, token.key).to_text();
    Ok(donjon_home::replace(&local_token::path(&context.home, joiner.name()), own.as_bytes())?)
}

/// The others shut it out at once, and it is told so if it can be reached.
pub fn expel(context: &Context, name: &Name) -> Result<()> {
    let mut cluster =
        Cluster::of(context, name)?.with_context(|| format!("`{name}` is in no cluster"))?;
    cluster.strike(name);
    cluster.save()?;
    let path = roster_path(&context.home, name);
    fs::remove_file(&path).at("remove", &path)?;
    // It goes first. Dropped by one node before the rest, it would tell them of that loss, and
    // `global` would have them drop that node too.
    let (leaver, roster) = (context.enclave(name)?, cluster.signed_roster()?);
    let ((told, heard), urgent) = (mpsc::channel::<()>(), roster.clone());
    std::thread::spawn(move || {
        let _ = Visit::of(leaver).and_then(|mut it| it.hand_over(roster));
        drop(told);
    });
    // Its host must not be able to hold the expulsion up.
    let _ = heard.recv_timeout(HEAD_START);
    let missed = cluster.sync_after(Some(&urgent))?;
    let _ = heard.recv_timeout(HEAD_START);
    missed.into_result("the expulsion")
}
