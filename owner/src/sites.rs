//! What is particular to a tls enclave: its ports.

use std::path::Path;

use anyhow::{Result, bail};
use donjon_admin::{Enclave, Opening};
use donjon_local_files::Turn;
use donjon_protocol::encoding::{decode, encode};
use donjon_protocol::fault::Fault;
use donjon_protocol::identity::{Kind, Name};
use donjon_protocol::network::{Ports, Transport};
use donjon_protocol::sites::{Configuration, Reach, SitesCommand};
use donjon_protocol::text::Escaped;
use donjon_session::Session;
use donjon_session::record::{Location, Packed, Record};

use crate::options::{HostOptions, LaunchOptions};
use crate::{Owner, next_bundle};

/// Ports are measured, so a configuration with new ones needs an upgrade. An enclave on this machine
/// is upgraded here, and the session that is given back is with the new one.
pub fn prepare_for(
    owner: &Owner,
    enclave: &mut Enclave,
    mut session: Session,
    configuration: Configuration,
    path: &Path,
) -> Result<Session> {
    let (identity, reach) = (&session.attested().identity, configuration.reach());
    if identity.pin.is_some() || reach.missing_from(&identity.limits).is_none() {
        return Ok(session);
    }
    if let Location::Local { .. } = enclave.record.place {
        // No connection is to be dropped, and no port opened, for a file that will be refused.
        session.image_command(encode(&SitesCommand::Check(configuration)))?;
    }
    drop(session);
    make_room(owner, &enclave.name, &reach, &path.to_string_lossy())?;
    *enclave = owner.enclave(&enclave.name)?;
    Ok(enclave.open(Opening::Never)?)
}

/// Tells the user if the sites have not started. The enclave runs all the same, so that its
/// configuration can be replaced.
pub fn after_start(owner: &Owner, name: &Name) -> Result<()> {
    let Some(Packed { identity, .. }) = Record::require(&owner.home, name)?.packed else {
        return Ok(());
    };
    if identity.kind == Kind::Tls && identity.pin.is_none() {
        let mut session = owner.enclave(name)?.open(Opening::Never)?;
        let trouble: Option<Fault> =
            decode(&session.image_command(encode(&SitesCommand::StartFailure))?)?;
        if let Some(fault) = trouble {
            owner.notice(format!(
                "`{name}` serves nothing, and keeps trying: {}",
                Escaped(&fault.message)
            ));
        }
    }
    Ok(())
}

/// Upgrades the enclave to have the ports and sockets of `reach`. `what` names their configuration.
pub fn make_room(owner: &Owner, name: &Name, reach: &Reach, what: &str) -> Result<()> {
    let record = Record::require(&owner.home, name)?;
    let Some(Packed { identity, .. }) = &record.packed else { return Ok(()) };
    let limits = &identity.limits;
    let Some(options) = reach.missing_from(limits) else { return Ok(()) };
    let need = format!("{what} needs ports or sockets that `{name}` lacks");
    match record.place {
        // The enclave refuses these, and says why.
        _ if !reach.sockets.is_empty() && !identity.platform.capabilities().takes_descriptors => {
            return Ok(());
        }
        Location::Local { .. } => {}
        Location::Served(_) => bail!("{need}; first run `donjon upgrade {name} {options}`"),
        Location::Connected(_) | Location::Unknown => bail!(
            "{need}; first run `donjon upgrade {name} {options} --out BUNDLE`, and have its host \
             launch that"
        ),
    }
    // Whoever has the turn may be waiting for the cluster's ledger, which this command holds.
    let Some(_turn) = Turn::try_take(&owner.home, name)? else {
        bail!("{need}, and another command is at work on it");
    };
    // This fails for an enclave that is stopped or rolled back, which a deploy must not revive.
    owner.enclave(name)?.open(Opening::Never)?;
    owner.notice(format!("{need}, so it restarts with {options}"));
    let tcp = |port: &u16| Ports::one(Transport::Tcp, *port);
    let launch = LaunchOptions {
        allow_listen: Some(reach.listen.union(&limits.listen).map(tcp).collect()),
        allow_connect: Some(
            reach.connect.union(&limits.connect).map(|it| tcp(it).into()).collect(),
        ),
        allow_socket: Some(reach.sockets.union(&limits.sockets).cloned().collect()),
        ..LaunchOptions::default()
    };
    next_bundle::replace_bundle(owner, name, &launch, &HostOptions::default())
}
