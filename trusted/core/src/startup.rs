//! Starts the core in an enclave's process, and the threads that keep it going.

use std::sync::{OnceLock, mpsc};

use donjon_platforms::{LauncherEvent, Notices};
use donjon_protocol::control::{Ask, Phase};
use donjon_protocol::coordinator::COORDINATOR_TICKET;
use donjon_protocol::fault::Fault;
use donjon_protocol::identity::{IDENTITY_VARIABLE, Identity};
use donjon_protocol::text::Escaped;

use crate::assembly::{Core, CoreSetup};
use crate::image::Image;
use crate::state::CoreState;
use crate::{session, spawn};

static CORE: OnceLock<&'static Core> = OnceLock::new();

/// Builds the core, takes over the standard streams, and lets sessions in. If any of that fails,
/// the process ends.
pub fn main(image: &Image) -> &'static Core {
    let (flusher, wakeups) = mpsc::sync_channel(1);
    let (core, notices) = take_over_process(image, flusher).unwrap_or_else(|fault| {
        eprintln!("{fault}");
        image.lifecycle.terminate(1)
    });
    CORE.get_or_init(|| core);
    serve(core, notices, wakeups).unwrap_or_else(|fault| core.shutdown.abort(fault));
    core
}

/// This process's core, if it has one and [`main`] has built it.
///
/// This is for functions that C code calls, which cannot be handed the core. An image gets its core
/// from [`crate::Lifecycle::attach`].
pub fn started() -> Option<&'static Core> {
    CORE.get().copied()
}

/// Like [`started`], for functions that C code can reach only once the core has started.
pub fn global() -> &'static Core {
    started().expect("the core has started")
}

fn take_over_process(
    image: &Image,
    flusher: mpsc::SyncSender<()>,
) -> Result<(&'static Core, Notices), Fault> {
    let identity = std::env::var(IDENTITY_VARIABLE).map_err(Fault::host)?;
    let identity = Identity::from_hex(&identity).map_err(Fault::host)?;
    let platform = donjon_platforms::select(identity.platform);
    platform.confine()?;
    let (notices, launcher) = Notices::open(platform.takes_descriptors()).map_err(Fault::host)?;
    let (input, stdin) = std::io::pipe().map_err(Fault::host)?;
    let (image, launcher, is_core_alone) = (*image, launcher.into(), notices.is_core_alone);
    let core = Core::new(CoreSetup {
        identity,
        image,
        platform,
        launcher,
        is_core_alone,
        stdin,
        flusher,
    })?;
    // This comes last, so that the host can still be shown why an earlier step has failed.
    rustix::stdio::dup2_stdin(&input).map_err(Fault::host)?;
    core.output.replace_standard_streams().map_err(Fault::host)?;
    Ok((core, notices))
}

/// Opens the sealed store if there is one, and lets sessions in.
fn serve(core: &'static Core, notices: Notices, wakeups: mpsc::Receiver<()>) -> Result<(), Fault> {
    spawn("donjon-host", move || follow_notices(core, notices))?;
    spawn("donjon-output", || core.output.pass_on_forever())?;
    if core.identity.name.is_some() {
        spawn("donjon-flusher", move || core.flusher.run(&wakeups))?;
        core.logs.note_own("boot", &core.identity.digest().to_string());
        core.unlocker.unattended();
    } else {
        core.state.enter(CoreState::Running);
    }
    spawn("donjon-accept", move || core.callers.handshakes.serve(|it| session::start(core, it)))
}

fn follow_notices(core: &'static Core, mut notices: Notices) {
    let Core { identity, shutdown, .. } = core;
    loop {
        match notices.receive() {
            Ok(LauncherEvent::Connection(socket)) => core.callers.handshakes.add(socket),
            Ok(LauncherEvent::Dialled(socket, COORDINATOR_TICKET)) => {
                if let Some(coordinator) = core.coordinator {
                    coordinator.dialled(socket.into());
                }
            }
            Ok(LauncherEvent::Dialled(socket, ticket)) => core.peers.dialled(ticket, socket.into()),
            Ok(LauncherEvent::Stop) => shutdown.begin(Phase::Stopped),
            Ok(LauncherEvent::Abort(fault)) => shutdown.abort(quote_host(identity, &fault)),
            Ok(LauncherEvent::Exceeded(fault)) => {
                shutdown.kill_workload(quote_host(identity, &fault))
            }
            Ok(LauncherEvent::Refused(line)) => {
                core.output.report_refusal(&Escaped(&line).to_string())
            }
            Ok(LauncherEvent::Contact) => {
                core.deployed.note_contact();
                // If the launcher has gone, the next notice says so.
                let _ = core.host.launcher.ask(&Ask::Noted);
            }
            Err(_) => shutdown.abort(Fault::interrupted("the launcher has gone")),
        }
    }
}

/// Marks a fault as the host's words, unless it only names the owner's own memory limit.
fn quote_host(identity: &Identity, fault: &Fault) -> Fault {
    match *fault == identity.limits.memory_fault() {
        true => fault.clone(),
        false => Fault::limit(format!("the host says: {}", Escaped(&fault.message))),
    }
}
