//! `donjon backup` and `donjon restore`.

use std::path::PathBuf;

use anyhow::{Result, bail};
use donjon_admin::backup::FinishedBackup;
use donjon_owner::lifecycle::{self, RestoreOptions};
use donjon_owner::options::HostOptions;
use donjon_protocol::identity::Name;
use donjon_protocol::text::{Escaped, Size};
use donjon_session::record::Record;
use serde_json::json;

use crate::context::Context;
use crate::options::{self, HostArgs, LaunchArgs};
use crate::output::{OutputDraft, keep_apart, spare_private_key};
use crate::terminal::notice;

#[derive(clap::Args)]
pub struct Backup {
    /// The enclave, which may be running or stopped
    name: Name,
    /// The file to write. One that is there is replaced only by a whole backup
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
}

impl Backup {
    pub fn run(self, context: &Context) -> Result<()> {
        let Self { name, out } = &self;
        Record::require(&context.home, name)?;
        let draft = OutputDraft::begin(out)?;
        let FinishedBackup { summary, damage } = lifecycle::back_up(context, name, draft.file())?;
        if let Some(fault) = damage {
            let aside = draft.publish_beside("damaged")?;
            bail!(
                "the host has damaged the data folder: {}. All else is saved in {}",
                Escaped(fault.message.split(';').next().unwrap_or_default()),
                aside.display()
            );
        }
        let is_stream = draft.is_stream();
        draft.publish()?;
        if let Some(fault) = &summary.unsealed {
            notice(format!("the backup has all that was synced, but no later change: {fault}"));
        }
        notice(format!(
            "{name} is backed up to {}, with {} of state",
            out.display(),
            Size(summary.size)
        ));
        if is_stream {
            return Ok(());
        }
        let (name, file) = (name.as_str(), out.display().to_string());
        context.report(json!({ "name": name, "file": file, "state_bytes": summary.size }), "")
    }
}

#[derive(clap::Args)]
pub struct RestoreArgs {
    /// The enclave, by the name that it had
    name: Name,
    /// From `donjon backup`
    file: PathBuf,
    /// Ask neither before replacing the enclave's state, nor before reviving grants
    #[arg(long)]
    force: bool,
    /// Only write the backup's bundle here, for a host that uses `donjon launch`
    #[arg(long, value_name = "BUNDLE", conflicts_with_all = ["on", "listen"])]
    out: Option<PathBuf>,
    /// On this machine, also take connections at this address or socket
    #[arg(long, value_name = "ADDR", conflicts_with = "on")]
    #[arg(value_parser = options::address_or_socket)]
    listen: Option<String>,
    #[command(flatten)]
    launch: LaunchArgs,
    #[command(flatten)]
    remote: HostArgs,
}

impl RestoreArgs {
    pub fn run(self, context: &Context) -> Result<()> {
        let Self { name, file, force, out, listen, launch, remote } = self;
        let (launch, host) = (&launch.options(), &HostOptions { listen, ..remote.options() });
        let options = &RestoreOptions { name: &name, file: &file, force, launch, host };
        let Some(out) = &out else { return lifecycle::restore(context, options) };
        spare_private_key(out)?;
        keep_apart(Some(out), [&file])?;
        lifecycle::bundle_of_backup(context, options, out)?;
        notice("once the host has launched it, restore again, with --on in place of --out");
        Ok(())
    }
}
