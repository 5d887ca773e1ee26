//! A VM that a launcher has started. Init passes the launcher's notices to the core, and the core's
//! asks about files and peers to the launcher.

use std::fs::File;
use std::io;
use std::net::{Ipv6Addr, SocketAddr, TcpStream};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use donjon_launcher::{EnclaveSupervisor, GuestNetwork, HostServices, Instance, spawn};
use donjon_platforms::{LauncherEvent, LauncherLink, Notices};
use donjon_protocol::control::{Ask, NOTICE_PORT, Phase, Reply};
use donjon_protocol::coordinator::COORDINATOR_TICKET;
use donjon_protocol::identity::Identity;
use donjon_protocol::network::Transport;
use rustix::io::Errno;

use crate::attester::GuestAttester;
use crate::enclave::GuestLaunch;
use crate::failure::{BAD_KERNEL, Because, BootFailure, NO_CORE, NO_LAUNCHER};
use crate::network::dhcp::Lease;
use crate::publishing::PublishedPorts;
use crate::{attribute, names_in, poll_for};

/// Where QEMU's user network has the host, beside the router's address of IPv4.
const HOST_BY_IPV6: Ipv6Addr = Ipv6Addr::new(0xfec0, 0, 0, 0, 0, 0, 0, 2);
const PORT_PATIENCE: Duration = Duration::from_secs(10);
/// The end of the VM cuts off whatever is still on its way to a client.
const CLIENT_PATIENCE: Duration = Duration::from_secs(1);

pub fn notice_port() -> Option<OwnedFd> {
    const CONSOLE_DEVICE: &str = "0x0003";
    let kind = |name: &String| attribute(format!("/sys/bus/virtio/devices/{name}/device"));
    names_in("/sys/bus/virtio/devices").iter().find(|name| kind(name) == CONSOLE_DEVICE)?;
    poll_for(PORT_PATIENCE, || {
        let name = |port: &String| attribute(format!("/sys/class/virtio-ports/{port}/name"));
        let ports = names_in("/sys/class/virtio-ports");
        let port = ports.iter().find(|port| name(port) == NOTICE_PORT)?;
        File::open(format!("/dev/{port}")).ok().map(Into::into)
    })
}

struct ViaLauncher {
    launcher: Arc<LauncherLink>,
    attester: GuestAttester,
    ports: Arc<PublishedPorts>,
    is_stopping: AtomicBool,
}

#[derive(Clone)]
enum HostedEnclave {
    Run(Arc<Instance>),
    Named(Arc<EnclaveSupervisor>),
}

/// Returns when the VM is to end.
pub fn serve(
    identity: Identity,
    attester: GuestAttester,
    notices: OwnedFd,
    lease: &Lease,
) -> Result<(), BootFailure> {
    let bundle = crate::bundle::load()?;
    let (notices, launcher) = Notices::over(notices, Some(lease.router)).because(NO_LAUNCHER)?;
    let launcher = Arc::new(launcher);
    let ports = PublishedPorts::start(launcher.clone(), lease.address).because(BAD_KERNEL)?;
    let services = Arc::new(ViaLauncher { launcher, attester, ports, is_stopping: false.into() });
    let launch = GuestLaunch {
        identity,
        bundle,
        network: GuestNetwork { host_loopback: Some((lease.router, HOST_BY_IPV6)) },
        is_core_alone: notices.is_core_alone,
        services: services.clone(),
    };
    let last = match &launch.identity.name {
        Some(name) => {
            let supervisor = launch.supervise(name, || 0)?;
            follow(notices, &HostedEnclave::Named(supervisor.clone()), &services);
            supervisor.instance()
        }
        None => {
            let run = launch.start().map_err(|_| NO_CORE)?;
            let enclave = HostedEnclave::Run(run.clone());
            let following = spawn("notices", move || follow(notices, &enclave, &services));
            following.map_err(|_| BAD_KERNEL)?;
            run
        }
    };
    last.wait();
    last.await_clients(CLIENT_PATIENCE);
    crate::network::sending::await_acknowledgements();
    Ok(())
}

/// Returns once it has ended the enclave.
fn follow(mut notices: Notices, enclave: &HostedEnclave, services: &ViaLauncher) {
    let last_word = loop {
        match notices.receive() {
            Ok(LauncherEvent::Connection(socket)) => enclave.admit(socket.into()),
            Ok(LauncherEvent::Dialled(socket, COORDINATOR_TICKET)) => {
                let _ = enclave.instance().hand_to_trusted_core(COORDINATOR_TICKET, &socket.into());
            }
            Ok(LauncherEvent::Dialled(socket, ticket)) => {
                // The core gives up on a peer by itself.
                let _ = enclave.instance().hand_dialled(ticket, &socket.into());
            }
            Ok(LauncherEvent::Refused(line)) => {
                enclave.instance().report_refusal(format!("the host says: {line}"));
            }
            Ok(LauncherEvent::Contact) => {}
            Ok(LauncherEvent::Abort(fault) | LauncherEvent::Exceeded(fault)) => break Some(fault),
            Ok(LauncherEvent::Stop) | Err(_) => break None,
        }
    };
    services.is_stopping.store(true, Relaxed);
    last_word.into_iter().for_each(|fault| enclave.instance().abort(fault));
    match enclave {
        HostedEnclave::Run(run) => run.stop(),
        HostedEnclave::Named(supervisor) => supervisor.stop(),
    }
}

impl HostedEnclave {
    fn instance(&self) -> Arc<Instance> {
        match self {
            Self::Run(run) => run.clone(),
            Self::Named(supervisor) => supervisor.instance(),
        }
    }

    /// The client sees a failure as a closed connection.
    fn admit(&self, client: TcpStream) {
        let instance = self.instance();
        match self.clone() {
            Self::Named(supervisor) if !instance.is_live() => {
                let admit = move || drop(supervisor.live_instance().map(|it| it.admit(&client)));
                let _ = spawn("client", admit);
            }
            _ => _ = instance.admit(&client),
        }
    }
}

impl HostServices for ViaLauncher {
    fn answer(&self, ask: Ask, _: &Arc<Instance>) -> io::Result<Reply> {
        let launcher = Some(&*self.launcher);
        match ask {
            Ask::Evidence(data) => self.attester.evidence(&data, launcher).map(Reply::Evidence),
            Ask::SealingKey => self.attester.sealing_key(launcher),
            Ask::EarlierKey(version) => self.attester.earlier_key(version),
            about_files_or_peers => self.launcher.ask(&about_files_or_peers),
        }
    }

    /// To the launcher the VM is one process. So it hears of no end but that of the whole VM.
    fn observe(&self, report: &Ask) {
        let is_last = self.is_stopping.load(Relaxed);
        let _ = match report {
            Ask::Report(Phase::Restarting | Phase::Stopped) if !is_last => {
                self.launcher.ask(&Ask::Report(Phase::Starting))
            }
            Ask::Unsaved(_) if !is_last => return,
            report => self.launcher.ask(report),
        };
    }

    fn lend(&self, _: &str) -> io::Result<OwnedFd> {
        Err(Errno::PERM.into())
    }

    fn bind(
        &self,
        socket: BorrowedFd,
        transport: Transport,
        address: SocketAddr,
    ) -> io::Result<()> {
        self.ports.bind(socket, transport, address)
    }
}
