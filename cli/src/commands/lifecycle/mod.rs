//! The life of a named enclave, and the steps that its commands share.

mod backup;
mod consent;
mod release;
mod restore;
mod start;
mod stop;
mod unfinished;
mod upgrade;

use anyhow::{Context as _, Result, ensure};
use donjon_admin::{Enclave, Opening};
use donjon_protocol::identity::{Kind, Name};
use donjon_session::Session;
use donjon_session::record::{Packed, Place, Record};

pub use backup::Backup;
pub use restore::Restore;
pub use start::{start, start_default};
pub use stop::{remove, stop};
pub use unfinished::awaited_bundle;
pub use upgrade::{Consent, Upgrade, exposes, pack, supersede, unlock, upgrade};

use super::logs;
use crate::context::Context;
use crate::options::{self, Launch};
use crate::terminal::{self, notice};
use crate::{Usage, cluster, report};

#[derive(clap::Args)]
pub struct New {
    /// beam, lua, native, keys or tls
    #[arg(value_parser = options::kind)]
    pub kind: Kind,
    /// By which other commands know it. It is measured
    #[arg(long)]
    pub name: Name,
    #[command(flatten)]
    pub launch: Launch,
}

pub fn announce(context: &Context, name: &Name, event: &str, session: &Session) -> Result<()> {
    let attested = session.attested();
    let summary = terminal::summary(&attested.identity, terminal::kind_of(attested));
    notice(format!("{name} {event}: {summary}"));
    if let donjon_verifier::Proof::Hardware(_) = &attested.proof {
        attested.notes.iter().for_each(notice);
    }
    context.report(report::describe(attested).0, "")
}

fn packed_here<'a>(name: &Name, record: &'a Record) -> Result<&'a Packed> {
    record.packed.as_ref().with_context(|| {
        format!(
            "`{name}` was packed on another machine, or after this one's backup; do this there, or \
             bring its file enclaves/{name}/record here. `donjon rm {name} --forget` gives it up"
        )
    })
}

fn check_same_kind(name: &Name, packed: &Packed, wanted: Kind) -> Result<()> {
    let kind = packed.identity.kind;
    ensure!(
        kind == wanted,
        "`{name}` is a {kind} enclave; choose another name, or `donjon rm {name}`"
    );
    Ok(())
}

fn is_remote(record: &Record) -> bool {
    matches!(record.place, Place::Served(_) | Place::Connected(_))
}

/// Before anything is started for a `--join` that cannot work.
fn check_join(context: &Context, name: &Name, launch: &Launch, kind: Kind) -> Result<()> {
    let Some(target) = &launch.join else { return Ok(()) };
    ensure!(
        launch.pin.is_none(),
        Usage("a pinned enclave joins no cluster, whose members run code in each other".into())
    );
    cluster::find(context, target, name, kind).map(drop)
}

fn note_join(context: &Context, name: &Name, launch: &Launch) -> Result<()> {
    launch.join.iter().try_for_each(|target| cluster::join_later(context, name, target))
}

/// Waits for the workload to boot. Also gives the deployments in use.
fn booted(enclave: &mut Enclave, opening: Opening) -> Result<(Session, Vec<u64>)> {
    let mut session = enclave.open(opening)?;
    let deployments = enclave
        .remember(&mut session, true)
        .inspect_err(|it| logs::show_why_it_ended(enclave, it))?;
    Ok((session, deployments))
}
