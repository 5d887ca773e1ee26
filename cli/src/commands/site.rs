//! What is particular to a tls enclave: its ports.

use std::path::Path;

use anyhow::{Result, bail};
use donjon_admin::{Enclave, Opening};
use donjon_local_files::Turn;
use donjon_protocol::encoding::{decode, encode};
use donjon_protocol::fault::Fault;
use donjon_protocol::identity::{Kind, Name, Platform};
use donjon_protocol::sites::{Command, Configuration, Reach};
use donjon_protocol::text::Escaped;
use donjon_session::Session;
use donjon_session::record::{Packed, Place, Record};

use crate::context::Context;
use crate::options::{Launch, Remote, Rule};
use crate::terminal::notice;

/// Ports are measured. Where the owner is the host too, those of a configuration are added, and
/// the session that is given back is with the upgraded enclave.
pub fn prepare_for(
    context: &Context,
    enclave: &mut Enclave,
    mut session: Session,
    configuration: Configuration,
    path: &Path,
) -> Result<Session> {
    let (identity, reach) = (&session.attested().identity, configuration.reach());
    if identity.pin.is_some() || reach.missing_from(&identity.limits).is_none() {
        return Ok(session);
    }
    if let Place::Local { .. } = enclave.record.place {
        // No connection is to be dropped, and no port opened, for a file that will be refused.
        session.image_command(encode(&Command::Check(configuration)))?;
    }
    drop(session);
    make_room(context, &enclave.name, &reach, &path.to_string_lossy())?;
    *enclave = context.enclave(&enclave.name)?;
    Ok(enclave.open(Opening::Never)?)
}

/// An enclave starts even if its sites cannot, so that they can be replaced. This says so.
pub fn after_start(context: &Context, name: &Name) -> Result<()> {
    let Some(Packed { identity, .. }) = Record::require(&context.home, name)?.packed else {
        return Ok(());
    };
    if identity.kind == Kind::Tls && identity.pin.is_none() {
        let mut session = context.enclave(name)?.open(Opening::Never)?;
        let trouble: Option<Fault> = decode(&session.image_command(encode(&Command::Trouble))?)?;
        if let Some(fault) = trouble {
            notice(format!(
                "`{name}` serves nothing, and keeps trying: {}",
                Escaped(&fault.message)
            ));
        }
    }
    Ok(())
}

/// `what` is the configuration that has this reach.
pub fn make_room(context: &Context, name: &Name, reach: &Reach, what: &str) -> Result<()> {
    let record = Record::require(&context.home, name)?;
    let Some(Packed { identity, .. }) = &record.packed else { return Ok(()) };
    let limits = &identity.limits;
    let Some(options) = reach.missing_from(limits) else { return Ok(()) };
    let need = format!("{what} needs ports or sockets that `{name}` lacks");
    match record.place {
        // The enclave refuses these, and says why.
        _ if identity.platform == Platform::Sgx && !reach.sockets.is_empty() => return Ok(()),
        Place::Local { .. } => {}
        Place::Served(_) => bail!("{need}; first run `donjon upgrade {name} {options}`"),
        Place::Connected(_) | Place::Unknown => bail!(
            "{need}; first run `donjon upgrade {name} {options} --out BUNDLE`, and have its host \
             launch that"
        ),
    }
    // Whoever has the turn may be waiting for the cluster's ledger, which this command holds.
    let Some(_turn) = Turn::try_take(&context.home, name)? else {
        bail!("{need}, and another command is at work on it");
    };
    // One that is stopped, or has been rolled back, is not for this to start or unlock.
    context.enclave(name)?.open(Opening::Never)?;
    notice(format!("{need}, so it restarts with {options}"));
    let launch = Launch {
        allow_listen: reach.listen.union(&limits.listen).map(Rule::tcp).collect(),
        allow_connect: reach.connect.union(&limits.connect).map(Rule::tcp).collect(),
        allow_socket: reach.sockets.union(&limits.sockets).cloned().collect(),
        ..Launch::default()
    };
    super::lifecycle::upgrade(context, name, &launch, &Remote::default())
}
