//! `donjon backup`.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use donjon_admin::Enclave;
use donjon_admin::backup::Written;
use donjon_protocol::identity::Name;
use donjon_protocol::text::{Escaped, Size};
use donjon_session::Session;
use donjon_session::record::Record;
use serde_json::json;

use crate::context::Context;
use crate::output::Draft;
use crate::packing::Bundle;
use crate::place;
use crate::terminal::{self, notice};

#[derive(clap::Args)]
pub struct Backup {
    /// The enclave, which may be running or stopped
    pub name: Name,
    /// The file to write. One that is there is replaced only by a whole backup
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
}

impl Backup {
    pub fn run(self, context: &Context) -> Result<()> {
        let Self { name, out } = &self;
        let record = Record::require(&context.home, name)?;
        let draft = Draft::begin(out)?;
        let write = |enclave: &mut Enclave, session| write(context, enclave, session, &draft);
        // A running enclave is not kept from other commands meanwhile.
        let Written { summary, damage } = match place::is_stopped(context, name, &record)? {
            true => place::with_core_alone(context, name, write)?,
            false => {
                let opened = context.open(name);
                let (mut enclave, session) =
                    opened.map_err(|it| place::explain(name, &record, it))?;
                write(&mut enclave, session)?
            }
        };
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
        if is_stream { Ok(()) } else { report(context, name, out, summary.size) }
    }
}

fn write(
    context: &Context,
    enclave: &Enclave,
    mut session: Session,
    draft: &Draft,
) -> Result<Written> {
    let bundle = Bundle::again(context, &enclave.name, enclave.packed_for_backup(&session)?)?;
    bundle.check_files()?;
    let progress = terminal::progress("backing up");
    enclave.back_up(&mut session, draft.file(), |out| bundle.write(out), progress)
}

fn report(context: &Context, name: &Name, out: &Path, state: u64) -> Result<()> {
    let file = out.display().to_string();
    context.report(json!({ "name": name.as_str(), "file": file, "state_bytes": state }), "")
}
