//! A VM without a launcher, as in a cloud. It answers on a port as `donjon launch` does, and keeps
//! the sealed state on a disk.

use std::io;
use std::net::{Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use donjon_launcher::frontend::{self, DeadlineStream, Handler};
use donjon_launcher::{
    CoordinatorDialer, Egress, EnclaveSupervisor, GuestNetwork, HostServices, Instance, PeerDialer,
};
use donjon_protocol::backup::{MAX_PIECE, Piece};
use donjon_protocol::control::{Ask, Reply};
use donjon_protocol::crypto::PublicKey;
use donjon_protocol::encoding::Stored;
use donjon_protocol::fault::Fault;
use donjon_protocol::hosting::{DISK_SESSION_PORT, EnclaveStatus, Response, Restore, Task};
use donjon_protocol::identity::{Identity, Name};
use donjon_protocol::network::Transport;
use minicbor::{Decode, Encode};
use parking_lot::Mutex;
use rustix::io::Errno;

use crate::attester::GuestAttester;
use crate::disk::StateDisk;
use crate::enclave::GuestLaunch;
use crate::failure::{Because, BootFailure, NO_NAME, NO_PORT};

struct OwnServices {
    attester: GuestAttester,
    disk: Mutex<StateDisk>,
    peers: PeerDialer,
    coordinator: CoordinatorDialer,
}

struct StandaloneGuest {
    name: Name,
    launch: GuestLaunch,
    services: Arc<OwnServices>,
    /// A restore replaces it.
    supervisor: Mutex<Arc<EnclaveSupervisor>>,
    /// Held while the enclave is stopped, removed or restored.
    changing: Mutex<()>,
}

/// Tells every client why the VM did not boot, since its owner may have no other way to find out.
struct FailedGuest {
    failure: String,
    host_key: PublicKey,
}

/// The first field of a bundle's label.
#[derive(Encode, Decode)]
struct LabelledIdentity(#[n(0)] Identity);

impl Stored for LabelledIdentity {
    const FORMAT: &'static str = "bundle";
}

/// Returns once the port is being served.
pub fn serve(identity: Identity, attester: GuestAttester) -> Result<(), BootFailure> {
    let listener =
        TcpListener::bind((Ipv6Addr::UNSPECIFIED, DISK_SESSION_PORT)).because(NO_PORT)?;
    let host_key = attester.host_key();
    let (handler, outcome): (Arc<dyn Handler>, _) = match StandaloneGuest::start(identity, attester)
    {
        Ok(guest) => (Arc::new(guest), Ok(())),
        Err(it) => (Arc::new(FailedGuest { failure: it.to_string(), host_key }), Err(it)),
    };
    frontend::serve(listener.into(), handler).map_err(|_| NO_PORT)?;
    outcome
}

impl StandaloneGuest {
    fn start(identity: Identity, attester: GuestAttester) -> Result<Self, BootFailure> {
        let name = identity.name.clone().ok_or(NO_NAME)?;
        let bundle = crate::bundle::load()?;
        let network = GuestNetwork { host_loopback: None };
        let peers = PeerDialer::new(&identity, &Egress::FromGuest(network));
        let coordinator = CoordinatorDialer::new(&identity, &Egress::FromGuest(network), true);
        let disk = StateDisk::find()?.into();
        let services = Arc::new(OwnServices { attester, disk, peers, coordinator });
        let launch = GuestLaunch {
            identity,
            bundle,
            network,
            is_core_alone: false,
            services: services.clone(),
        };
        let supervisor = supervise(&launch, &name, &services)?.into();
        Ok(Self { name, launch, services, supervisor, changing: Mutex::default() })
    }

    fn supervisor(&self) -> Arc<EnclaveSupervisor> {
        self.supervisor.lock().clone()
    }

    /// The ids of processes mean nothing outside the VM.
    fn status(&self) -> Response {
        let status = self.supervisor().status();
        Response::EnclaveStatus(EnclaveStatus { pid: None, workload_pid: None, ..status })
    }

    fn restore(&self, order: &Restore, client: &TcpStream) -> Result<Response, Fault> {
        let (identity, disk) = (&self.launch.identity, &self.services.disk);
        let mut source = DeadlineStream::for_upload(client);
        if source.receive_label::<LabelledIdentity>(order.label)?.0 != *identity {
            return Err(Fault::failed(
                "this VM has booted another image than the one that was last packed for it; boot \
                 that, and then restore again",
            ));
        }
        frontend::respond(client, &Response::Done).map_err(Fault::failed)?;
        if identity.pin.is_some() {
            return Err(Fault::refused("a pinned enclave takes no state from its owner"));
        }
        if disk.lock().has_state() && !order.may_replace {
            return Err(Fault::taken("it has state already"));
        }
        let staged = self.stage(&mut source, order.size);
        staged.inspect_err(|_| drop(disk.lock().discard_staged()))?;
        self.supervisor().stop();
        let placed = disk.lock().adopt_staged(order.id).map_err(unwritable);
        let started = supervise(&self.launch, &self.name, &self.services);
        *self.supervisor.lock() = started.map_err(Fault::host)?;
        placed.map(|()| self.status())
    }

    fn stage(&self, source: &mut DeadlineStream, size: u64) -> Result<(), Fault> {
        let disk = &self.services.disk;
        disk.lock().discard_staged().map_err(unwritable)?;
        if disk.lock().space() < size {
            return Err(Fault::limit("the backup does not fit the VM's disk beside its state"));
        }
        source.ask_for_backup(size)?;
        let (mut received, mut has_root) = (0, false);
        while let Some(Piece { file, bytes }) = source.receive(MAX_PIECE)? {
            disk.lock().stage(&file, &bytes).map_err(unwritable)?;
            (received, has_root) = (received + bytes.len() as u64, has_root || file == "root");
        }
        match received == size && has_root {
            true => Ok(()),
            false => Err(Fault::failed("the backup is incomplete")),
        }
    }
}

fn supervise(
    launch: &GuestLaunch,
    name: &Name,
    services: &Arc<OwnServices>,
) -> Result<Arc<EnclaveSupervisor>, BootFailure> {
    let services = services.clone();
    launch.supervise(name, move || services.disk.lock().usage())
}

fn unwritable(error: io::Error) -> Fault {
    Fault::host(format!("the VM cannot write its disk: {error}"))
}

impl Handler for StandaloneGuest {
    fn host_key(&self) -> PublicKey {
        self.services.attester.host_key()
    }

    fn connect(&self, _: Option<PublicKey>, _: &Name, client: &TcpStream) -> Result<(), Fault> {
        let down = |_| Fault::failed("the enclave is not running in this VM; reset the VM");
        self.supervisor().admit(client).map_err(down)
    }

    fn order(
        &self,
        user: PublicKey,
        task: Task,
        client: &TcpStream,
    ) -> Result<Option<Response>, Fault> {
        if user != self.launch.identity.owner {
            return Err(Fault::refused("only the enclave's owner may give this VM orders"));
        }
        if let Task::Inspect(name) | Task::Stop(name) | Task::Remove(name) | Task::Restored(name, _) =
            &task
            && *name != self.name
        {
            return Err(Fault::refused(format!("the enclave at this address is not `{name}`")));
        }
        let _one_at_a_time = (!matches!(task, Task::Inspect(_))).then(|| self.changing.lock());
        let (supervisor, disk) = (self.supervisor(), &self.services.disk);
        Ok(Some(match task {
            Task::Inspect(_) => self.status(),
            Task::Restore(order) => self.restore(&order, client)?,
            Task::Restored(_, id) if disk.lock().last_restore() == Some(id) => self.status(),
            Task::Restored(..) => return Err(Fault::missing("that restore has not taken place")),
            Task::Stop(_) => {
                supervisor.stop();
                supervisor.check_saved().map(|()| Response::Done)?
            }
            Task::Remove(_) => {
                supervisor.stop();
                disk.lock().clear().map(|()| Response::Done).map_err(unwritable)?
            }
            Task::Launch(_) | Task::LaunchCore(_) => {
                return Err(Fault::failed(
                    "this VM runs the image that it has booted; reset it, or boot a new one from \
                     `donjon upgrade --disk-image`",
                ));
            }
        }))
    }
}

impl Handler for FailedGuest {
    fn host_key(&self) -> PublicKey {
        self.host_key
    }

    fn connect(&self, _: Option<PublicKey>, _: &Name, _: &TcpStream) -> Result<(), Fault> {
        Err(Fault::host(&self.failure))
    }

    fn order(&self, _: PublicKey, _: Task, _: &TcpStream) -> Result<Option<Response>, Fault> {
        Err(Fault::host(&self.failure))
    }
}

impl HostServices for OwnServices {
    fn answer(&self, ask: Ask, enclave: &Arc<Instance>) -> io::Result<Reply> {
        match ask {
            Ask::Evidence(data) => self.attester.evidence(&data, None).map(Reply::Evidence),
            Ask::SealingKey => self.attester.sealing_key(None),
            Ask::EarlierKey(version) => self.attester.earlier_key(version),
            Ask::Peer { roster, member, ticket } => {
                self.peers.dial(enclave, &roster, member, ticket).map(|()| Reply::Done)
            }
            Ask::Coordinator(first) => self.coordinator.dial(enclave, first).map(|()| Reply::Done),
            about_files => self.disk.lock().serve(about_files),
        }
    }

    fn observe(&self, _: &Ask) {}

    fn lend(&self, _: &str) -> io::Result<OwnedFd> {
        Err(Errno::PERM.into())
    }

    fn bind(&self, socket: BorrowedFd, _: Transport, address: SocketAddr) -> io::Result<()> {
        Ok(rustix::net::bind(socket, &address)?)
    }
}
