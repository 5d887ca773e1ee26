//! An enclave without a name, which lasts for one program.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail};
use donjon_admin::workload::{CodeKind, Workload};
use donjon_host::launcher::Launcher;
use donjon_session::record::Trust;
use donjon_session::{Error, Handshake, Session};

use crate::options::{HostOptions, LaunchOptions};
use crate::packing::{self, Bundle};
use crate::{Owner, place};

/// Launches an enclave that can run `program`, which was read from `file`, and gives `work` a session
/// with it. The enclave ends with `work`. Its session is given back for the sake of its evidence.
pub fn in_fresh_enclave<T>(
    owner: &Owner,
    file: &Path,
    program: &Workload,
    launch: &LaunchOptions,
    host: &HostOptions,
    work: impl FnOnce(&mut Session) -> donjon_session::Result<T>,
) -> Result<(T, Session)> {
    let kind = CodeKind::of(file)?.image();
    let bundle = Bundle::make(owner, kind, None, launch, None, Some(program))?;
    packing::check_release(owner, &bundle.packed.identity, program, &[file.into()])?;
    let mut trust = host.trust(Trust::default())?;
    let attest_and_work = |socket, trust: &Trust| {
        let expected = trust.expectation(Some(&bundle.packed))?;
        let handshake = Handshake::begin(socket, &owner.owner_key()?)?;
        let mut session = handshake.verify(&expected, &owner.home)?;
        work(&mut session).map(|result| (result, session))
    };
    if let Some(address) = &host.on {
        return Ok(attest_and_work(place::launch_on(owner, address, &trust, &bundle)?, &trust)?);
    }

    place::trust_this_host(owner, &mut trust)?;
    let launcher = Launcher { executable: owner.launcher.clone(), ..Launcher::new(&owner.home)? };
    let setup = launcher.set_up(&bundle.label, &bundle.tree)?;
    let has_scratch = setup.scratch.is_some();
    let instance = launcher.start(setup, None)?;
    let socket = instance.connect().map_err(|error| Error::Lost(error.to_string()));
    let result = socket.and_then(|socket| attest_and_work(socket.into(), &trust));
    // An enclave that has hung up is probably exiting, and its exit status will say why.
    let was_lost = matches!(result, Err(Error::Lost(_)));
    match result {
        Ok(_) => instance.end_run(),
        Err(_) => instance.kill_after(Duration::from_secs(was_lost.into())),
    }
    if was_lost {
        bail!("the enclave {}", instance.wait().how);
    }
    if has_scratch {
        instance.wait();
    }
    Ok(result?)
}
