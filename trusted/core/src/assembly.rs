//! Builds the core from its parts. Nothing here starts a thread or changes the process.

use std::io::PipeWriter;
use std::sync::{Arc, OnceLock, mpsc};

use donjon_platforms::{Inside, LauncherLink};
use donjon_protocol::fault::Fault;
use donjon_protocol::identity::Identity;
use parking_lot::Mutex;

use crate::access::Access;
use crate::boot::Booter;
use crate::callers::Callers;
use crate::cluster::ClusterState;
use crate::common::CommonParts;
use crate::coordinator::CoordinatorLink;
use crate::data::DataFolder;
use crate::deploy::{DataSnapshots, Deployed};
use crate::deployer::Deployer;
use crate::direct::DirectConnections;
use crate::evidence::Attester;
use crate::flusher::Flusher;
use crate::handshakes::Handshakes;
use crate::history::WorkloadHistory;
use crate::host::HostCalls;
use crate::image::Image;
use crate::logs::CoreLogs;
use crate::open_sessions::OpenSessions;
use crate::output::WorkloadOutput;
use crate::peers::PeerConnector;
use crate::programs::OwnerPrograms;
use crate::run::RunSlot;
use crate::services::WorkloadServices;
use crate::shutdown::ShutdownControl;
use crate::state::StateTracker;
use crate::storage::WorkloadStorage;
use crate::supervision::Supervision;
use crate::unlock::Unlocker;

/// All that a core takes from its surroundings.
pub struct CoreSetup {
    pub identity: Identity,
    pub image: Image,
    pub platform: Box<dyn Inside>,
    pub launcher: Arc<LauncherLink>,
    /// Whether the core is to serve its owner without booting the workload.
    pub is_core_alone: bool,
    /// The pipe into the standard input of a run.
    pub stdin: PipeWriter,
    /// Gets a message whenever the logs have new entries to seal.
    pub flusher: mpsc::SyncSender<()>,
}

/// The parts of the core. An image may use the public ones.
pub struct Core {
    pub identity: &'static Identity,
    pub image: &'static Image,
    pub host: &'static HostCalls,
    pub logs: &'static CoreLogs,
    pub state: &'static StateTracker,
    pub attester: &'static Attester,
    pub callers: Callers,
    pub cluster: &'static ClusterState,
    pub data: &'static DataFolder,
    pub deployed: &'static Deployed,
    pub output: &'static WorkloadOutput,
    pub services: WorkloadServices,
    pub shutdown: &'static ShutdownControl,
    pub(crate) coordinator: Option<&'static CoordinatorLink>,
    pub(crate) flusher: &'static Flusher,
    pub(crate) peers: &'static PeerConnector,
    pub(crate) run: &'static RunSlot,
    pub(crate) programs: &'static OwnerPrograms,
    pub(crate) supervision: &'static Supervision,
    pub(crate) deployer: Deployer,
    pub(crate) unlocker: Unlocker,
}

/// The parts live as long as the process, since threads that are never joined use them.
fn leak<T>(part: T) -> &'static T {
    Box::leak(Box::new(part))
}

impl Core {
    /// Builds a core, and hands it to its image. A part can be given only those that come before
    /// it.
    pub fn new(setup: CoreSetup) -> Result<&'static Self, Fault> {
        let identity = leak(setup.identity);
        let image = leak(setup.image.of_kind(identity.kind));
        let host = leak(HostCalls { platform: setup.platform, launcher: setup.launcher });
        let store = leak(OnceLock::new());
        let logs = leak(CoreLogs::new(store, host, setup.flusher));
        let history = leak(WorkloadHistory::new(identity.kind, store, logs));
        let state = leak(StateTracker::new(host, history, store, setup.is_core_alone));
        let common = CommonParts { identity, image, host, logs, state };

        let attester = leak(Attester::new(identity, host)?);
        let coordinator = identity
            .coordinator
            .as_ref()
            .map(|it| leak(CoordinatorLink::new(common, it, attester)));
        let data = leak(DataFolder::new(common));
        let storage = leak(WorkloadStorage::new(identity, state));
        let snapshots = leak(DataSnapshots { sandbox: image.sandbox, storage });
        let deployed = leak(Deployed::new(identity, state));

        let access = leak(Access::new(identity));
        let handshakes = leak(Handshakes::new(identity.platform.capabilities().takes_descriptors)?);
        let sessions = leak(OpenSessions::new(identity, host.platform.max_sessions()));
        let directs = leak(DirectConnections::new(common, access, deployed));
        let flusher = leak(Flusher { logs, state, data, directs });
        let cluster = leak(ClusterState::new(common, handshakes));
        let peers = leak(PeerConnector::new(common, cluster));

        let run = leak(RunSlot::new(data, &attester.signer, setup.stdin));
        let output = leak(WorkloadOutput::new(common, run).map_err(Fault::host)?);
        let programs = leak(OwnerPrograms { common, deployed, output });
        let shutdown = leak(ShutdownControl::new(common, sessions, deployed, run, output, flusher));
        let booter =
            leak(Booter::new(common, attester, data, deployed, snapshots, programs, shutdown));
        let supervision = leak(Supervision::new(common, booter, directs, shutdown));
        let deployer =
            Deployer::new(common, data, deployed, snapshots, programs, shutdown, supervision);

        let core = leak(Self {
            identity,
            image,
            host,
            logs,
            state,
            attester,
            callers: Callers { access, handshakes, sessions, directs, flusher },
            cluster,
            data,
            deployed,
            output,
            services: WorkloadServices { common, attester, storage, run, cluster, peers },
            shutdown,
            coordinator,
            flusher,
            peers,
            run,
            programs,
            supervision,
            deployer,
            unlocker: Unlocker {
                common,
                attester,
                coordinator,
                access,
                cluster,
                flusher,
                shutdown,
                supervision,
                unlocking: Mutex::default(),
            },
        });
        image.lifecycle.attach(core);
        Ok(core)
    }

    /// The workload has read `length` bytes of its input, where 0 is the end. Under SGX the host
    /// can fake the end, so this aborts a run whose client has not sent exactly as much as was
    /// read.
    pub fn count_input(&self, length: usize) {
        if let Some(Err(fault)) = self.run.get().map(|run| run.count_input(length)) {
            self.shutdown.abort(fault);
        }
    }
}

/// Where an image keeps the core that [`crate::Lifecycle::attach`] hands it.
#[derive(Default)]
pub struct CoreHandle(OnceLock<&'static Core>);

impl CoreHandle {
    pub const fn new() -> Self {
        Self(OnceLock::new())
    }

    pub fn set(&self, core: &'static Core) {
        self.0.get_or_init(|| core);
    }

    pub fn get(&self) -> &'static Core {
        self.0.get().expect("the core attaches itself before it calls the image")
    }
}
