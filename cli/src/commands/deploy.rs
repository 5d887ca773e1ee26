//! `donjon deploy`: code or a configuration for a named enclave.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use donjon_client::record::Place;
use donjon_client::workload::{CodeKind, Workload};
use donjon_client::{Enclave, Opening, Session, local_token};
use donjon_protocol::encoding::Stored;
use donjon_protocol::identity::{Identity, Name};
use donjon_protocol::sites::{CONFIGURATION_FILE, Configuration};

use super::{logs, site};
use crate::context::Context;
use crate::options::Give;
use crate::terminal::{self, notice};
use crate::{loading, packing};

pub fn deploy(context: &Context, name: &Name, give: &Give, code: &[PathBuf]) -> Result<()> {
    let mut enclave = context.enclave(name)?;
    let mut session = enclave.open(Opening::Never)?;
    let workload = read(context, &session.attested().identity, give, code)?;
    if let ([path], Some(compiled)) = (code, workload.code_file(CONFIGURATION_FILE))
        && CodeKind::of(path)? == CodeKind::Sites
    {
        let configuration = Configuration::from_stored(compiled)?;
        session = site::prepare_for(context, &mut enclave, session, configuration, path)?;
    }
    send(context, &mut enclave, session, &workload)?;
    notice(format!("deployed to {name}"));
    Ok(())
}

/// The one deployment of an enclave that was started with `--pin`.
pub fn pinned(
    context: &Context,
    enclave: &mut Enclave,
    session: Session,
    code: &Path,
) -> Result<Session> {
    let workload = read(context, &session.attested().identity, &Give::default(), &[code.into()])?;
    send(context, enclave, session, &workload)
}

fn read(context: &Context, identity: &Identity, give: &Give, code: &[PathBuf]) -> Result<Workload> {
    for path in code {
        loading::check_kind(path, identity.kind)?;
        ensure!(
            CodeKind::of(path)? != CodeKind::Escript,
            "{} is an escript, which is for `donjon run`; deploy a module or a release",
            path.display()
        );
    }
    let workload = give.with_code(code, identity.limits.memory)?;
    packing::check_release(context, identity, &workload, code)?;
    Ok(workload)
}

fn send(
    context: &Context,
    enclave: &mut Enclave,
    session: Session,
    workload: &Workload,
) -> Result<Session> {
    let (mut bar, size) = (terminal::progress("deploying"), workload.size());
    let deployed = enclave.deploy(session, workload, |sent| bar(sent, size));
    let mut session = deployed.inspect_err(|error| logs::show_why_it_ended(enclave, error))?;
    if let Place::Local { .. } = enclave.record.place {
        local_token::extend(&context.home, enclave, &mut session, workload)?;
    }
    Ok(session)
}
