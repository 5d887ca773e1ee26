//! One enclave's process, from its start to its end.

mod watch;

use std::io;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::{Child, Command};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

use donjon_protocol::control::{Notice, Phase, SHUTDOWN_GRACE};
use donjon_protocol::fault::Fault;
use donjon_protocol::identity::{Limits, Name};
use donjon_protocol::text::Escaped;
use parking_lot::Mutex;
use rustix::net::RecvFlags;
use rustix::process::{Pid, PidfdFlags, Signal};

use super::connector::{self, Connector, readable};
use super::control::ControlServer;
use super::peers::PeerDialer;
use super::{Launcher, SealedFolder, Setup, resolver};
use crate::sandbox::{Sandbox, network};
use crate::{Error, Result, Step, spawn};

/// How long an enclave has to tell its clients of a limit before it is killed.
const ABORT_GRACE: Duration = Duration::from_millis(250);
const FIRST_ASK: Duration = Duration::from_secs(2);

pub struct Instance {
    pub pid: u32,
    process: OwnedFd,
    connector: Connector,
    /// Where the workload runs, if not in the process itself.
    pub(super) sandbox: Option<Sandbox>,
    /// The id that the workload's main process has in its sandbox.
    workload: Mutex<Option<u32>>,
    workload_starts: AtomicU64,
    phase: Arc<Mutex<Phase>>,
    /// The limit that it was ended for.
    limit: OnceLock<Fault>,
    /// What was wrong with its end: it was cut short, or did not seal everything.
    unsaved: OnceLock<String>,
    limits: Limits,
    /// Dropped when the core has taken note of a contact.
    contact: Mutex<Option<mpsc::Sender<()>>>,
    /// Held while its asks are served. The last of them may outlast the process.
    serving: Mutex<()>,
    ending: OnceLock<Ending>,
}

#[derive(Clone, Debug)]
pub struct Ending {
    /// The last that it reported.
    pub phase: Phase,
    pub how: String,
}

impl Instance {
    /// Returns once the enclave has been handed its link to the launcher.
    pub fn start(
        launcher: &Launcher,
        mut setup: Setup,
        sealed: Option<Arc<Mutex<SealedFolder>>>,
    ) -> Result<Arc<Self>> {
        let identity = setup.identity.clone();
        if let Some(path) = identity.limits.sockets.iter().find(|it| !launcher.sockets.contains(it))
        {
            return Err(Error::Unusable(format!(
                "the host does not offer --allow-socket {}; its operator can give `donjon launch` \
                 or `donjon serve` the same flag",
                Escaped(path)
            )));
        }
        let dials_in = !identity.platform.capabilities().takes_descriptors;
        let (connector, notices) =
            Connector::new(dials_in, setup.sandbox.is_none()).step("make a socket")?;
        if launcher.is_core_alone {
            connector.notify(&Notice::CoreAlone, None).step("make a socket")?;
        }
        let may_connect = setup.sandbox.is_none() && !identity.limits.connect.is_empty();
        let names = may_connect.then(|| TcpListener::bind((Ipv4Addr::LOCALHOST, 0))).transpose();
        let names = names.step("open a port for name lookups")?;
        let resolver = names.as_ref().and_then(|it| Some(it.local_addr().ok()?.port()));
        setup
            .plan
            .connect
            .extend(resolver.into_iter().chain(connector.port().step("make a socket")?));
        sealed.iter().try_for_each(|sealed| sealed.lock().rescan())?;

        let (diagnostics, output) = io::pipe().step("make a pipe")?;
        let start_sandbox = |plan| Sandbox::start(&launcher.executable, plan, &output);
        let sandbox = setup.sandbox.as_ref().map(start_sandbox).transpose();
        let sandbox = sandbox.step("start the workload's sandbox")?;
        let mut command = setup
            .plan
            .command(&launcher.executable, identity.name.as_ref().map_or("run", Name::as_str));
        command.stdin(notices).stdout(output.try_clone().step("make a pipe")?).stderr(output);
        let patience = setup.start_timeout;
        let key = (!setup.evidence.is_hardware()).then(|| launcher.key.clone());
        // The enclave dies with the thread that started it, so that thread stays to watch it.
        let (sender, started) = mpsc::channel();
        spawn("watcher", move || {
            match Self::spawn(command, connector, sandbox, setup.identity.limits.clone()) {
                Err(error) => drop(sender.send(Err(error))),
                Ok((instance, child)) => {
                    let _ = sender.send(Ok(instance.clone()));
                    instance.watch(child, diagnostics, setup);
                }
            }
        })?;
        let instance: Arc<Self> =
            started.recv().map_err(io::Error::other).flatten().step("start the enclave")?;
        if let Some(Err(error)) = instance.sandbox.as_ref().map(Sandbox::await_built) {
            instance.kill_after(Duration::ZERO);
            instance.wait();
            return Err(error);
        }

        let served = instance
            .connector
            .connect(instance.exited(), patience, &Notice::Connection)
            .step("reach the enclave")
            .and_then(|link| {
                // A run's client hears of a failure itself, and should not wait for this.
                if identity.name.is_some() {
                    await_first_ask(&link).step("hear from the enclave")?;
                }
                instance.serve_network()?;
                let peers = PeerDialer::new(&identity, &launcher.egress);
                let service = ControlServer {
                    peers,
                    egress: launcher.egress.clone(),
                    identity,
                    key,
                    sealed,
                    // A workload that shares its core's process would get them too.
                    lends_files: launcher.trusts_cores && instance.sandbox.is_some(),
                    resolver,
                    phase: instance.phase.clone(),
                };
                let enclave = instance.clone();
                spawn("service", move || {
                    let serving = enclave.serving.lock();
                    service.serve(link, &enclave);
                    drop((service, serving));
                    // It cannot seal or attest any more. Usually it is exiting already.
                    enclave.kill_after(SHUTDOWN_GRACE);
                })?;
                if instance.sandbox.is_some() {
                    let enclave = instance.clone();
                    spawn("sandbox", move || enclave.serve_keeper())?;
                }
                let process = instance.process.try_clone().step("watch the enclave")?;
                names.map_or(Ok(()), |names| {
                    spawn("resolver", move || resolver::serve(&names, &process))
                })
            });
        if served.is_err() {
            instance.kill_after(ABORT_GRACE);
            return Err(Error::Unusable(format!(
                "the enclave did not start: it {}",
                instance.wait().how
            )));
        }
        Ok(instance)
    }

    fn serve_network(self: &Arc<Self>) -> Result<()> {
        let link = self.sandbox.as_ref().and_then(Sandbox::take_network_link);
        let (Some(link), enclave) = (link, self.clone()) else { return Ok(()) };
        let log = move |line| _ = enclave.connector.try_notify(&Notice::Refused(line));
        let enclave = self.clone();
        spawn("network", move || {
            drop(network::serve(link, &enclave.limits, log, || enclave.announce_contact()))
        })
    }

    /// Returns when the core has taken note, or has gone.
    fn announce_contact(&self) {
        let (noted, heard) = mpsc::channel::<()>();
        *self.contact.lock() = Some(noted);
        if self.connector.notify(&Notice::Contact, None).is_ok() {
            while heard.recv_timeout(ABORT_GRACE) == Err(mpsc::RecvTimeoutError::Timeout)
                && !self.has_exited()
            {}
        }
        // Nothing may get through that a later boot would not know of.
        if self.contact.lock().take().is_some() {
            self.kill_after(Duration::ZERO);
        }
    }

    pub(super) fn release_contact(&self) {
        self.contact.lock().take();
    }

    fn spawn(
        mut command: Command,
        connector: Connector,
        sandbox: Option<Sandbox>,
        limits: Limits,
    ) -> io::Result<(Arc<Self>, Child)> {
        let mut child = command.spawn()?;
        let process = rustix::process::pidfd_open(Pid::from_child(&child), PidfdFlags::empty());
        let process = process.inspect_err(|_| drop(child.kill().and(child.wait())))?;
        let phase = Arc::new(Phase::Starting.into());
        let (limit, serving, ending, workload, workload_starts) = Default::default();
        let pid = child.id();
        let instance = Self {
            pid,
            process,
            connector,
            sandbox,
            workload,
            workload_starts,
            phase,
            limit,
            unsaved: OnceLock::new(),
            limits,
            contact: Mutex::default(),
            serving,
            ending,
        };
        Ok((Arc::new(instance), child))
    }

    /// Becomes readable when the process has ended.
    pub fn exited(&self) -> BorrowedFd<'_> {
        self.process.as_fd()
    }

    pub fn has_exited(&self) -> bool {
        readable([self.exited()], Some(Duration::ZERO))[0]
    }

    pub fn phase(&self) -> Phase {
        *self.phase.lock()
    }

    pub(super) fn note_workload(&self, pid_in_sandbox: Option<u32>) {
        *self.workload.lock() = pid_in_sandbox;
        self.workload_starts.fetch_add(pid_in_sandbox.is_some().into(), Relaxed);
    }

    /// The enclave may be a stranger's, so its words are kept short and harmless.
    pub(super) fn note_unsaved(&self, fault: &Fault) {
        let why: String = Escaped(&fault.message).to_string().chars().take(500).collect();
        self.unsaved.get_or_init(|| match *fault == self.limits.stop_fault() {
            true => why,
            false => format!("could not store every change: {why}"),
        });
    }

    pub fn unsaved(&self) -> Option<&str> {
        self.unsaved.get().map(String::as_str)
    }

    /// The host's id of the workload's main process, where that is not the core.
    pub fn workload_pid(&self) -> Option<u32> {
        let pid_in_sandbox = (*self.workload.lock())?;
        self.sandbox.as_ref()?.host_pid(pid_in_sandbox)
    }

    /// How often its core has started the workload again.
    pub(super) fn workload_restarts(&self) -> u64 {
        self.workload_starts.load(Relaxed).saturating_sub(1)
    }

    pub fn connect(&self) -> io::Result<OwnedFd> {
        self.connector.connect(self.exited(), connector::DIAL_BACK_TIMEOUT, &Notice::Connection)
    }

    pub fn admit(&self, client: &TcpStream) -> io::Result<()> {
        self.connector.admit(self.exited(), client, &Notice::Connection)
    }

    pub(super) fn hand_dialled(&self, ticket: u64, peer: &TcpStream) -> io::Result<()> {
        self.connector.admit(self.exited(), peer, &|connector| Notice::Dialled(connector, ticket))
    }

    pub fn wait(&self) -> &Ending {
        self.ending.wait()
    }

    /// Ends it in good order, or by force if it takes too long.
    pub fn stop(&self) {
        let told = self.connector.notify(&Notice::Stop, None).is_ok();
        if told
            && !readable([self.exited()], Some(self.limits.time_to_stop() + SHUTDOWN_GRACE * 2))[0]
        {
            self.unsaved.get_or_init(|| {
                "could not store every change: it did not end in time, and was killed".into()
            });
        }
        self.kill_after(Duration::ZERO);
    }

    pub fn kill_after(&self, grace: Duration) {
        if !readable([self.exited()], Some(grace))[0] {
            // It fails only if the process has ended.
            let _ = rustix::process::pidfd_send_signal(&self.process, Signal::KILL);
        }
        // A core that waits on its own mount dies only once that is gone.
        self.sandbox.iter().for_each(Sandbox::end);
    }
}

/// Fails if the sandbox could not be built, which starting again would not mend.
fn await_first_ask(link: &OwnedFd) -> io::Result<()> {
    readable([link.as_fd()], Some(FIRST_ASK));
    match rustix::net::recv(link, &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT) {
        Ok((1.., _)) | Err(rustix::io::Errno::AGAIN) => Ok(()),
        _ => Err(io::ErrorKind::ConnectionAborted.into()),
    }
}
