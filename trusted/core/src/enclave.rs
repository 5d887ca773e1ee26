//! The enclave's shared state, and the threads that keep it going.

use std::collections::BTreeMap;
use std::io::PipeWriter;
use std::sync::{Arc, OnceLock, mpsc};

use donjon_platforms::{Inside, LauncherEvent, LauncherLink, Notices};
use donjon_protocol::control::{Ask, Phase};
use donjon_protocol::deploy::Stage;
use donjon_protocol::evidence::CpuSvn;
use donjon_protocol::fault::Fault;
use donjon_protocol::identity::{IDENTITY_VARIABLE, Identity};
use donjon_protocol::text::Escaped;
use parking_lot::Mutex;

use crate::access::Access;
use crate::audit::{self, Audit};
use crate::cluster::Cluster;
use crate::direct::Directs;
use crate::folder::Folder;
use crate::gate::Gate;
use crate::given::Given;
use crate::logs::OutputLog;
use crate::peers::Dials;
use crate::progress::{CoreState, Progress};
use crate::quotas::OpenSessions;
use crate::run::Run;
use crate::signer::Signer;
use crate::stdio::Stdio;
use crate::supervision::Supervision;
use crate::vitals::Vitals;
use crate::{Deployment, Image, spawn, unlock};
use donjon_store::{SealedTable, Store};

static ENCLAVE: OnceLock<Enclave> = OnceLock::new();

/// Sets the enclave up, takes over the standard streams, and lets sessions in. If any of that
/// fails, the process ends.
pub fn main(image: &'static dyn Image) -> &'static Enclave {
    match (Enclave::start(image).and_then(Enclave::serve), ENCLAVE.get()) {
        (Ok(()), _) => enclave(),
        (Err(fault), Some(enclave)) => enclave.abort(fault),
        (Err(fault), None) => {
            eprintln!("{fault}");
            image.terminate(1)
        }
    }
}

/// It is there before any method of the image is called.
pub fn enclave() -> &'static Enclave {
    ENCLAVE.get().expect("the enclave has started")
}

/// For code that can also run before [`main`].
pub fn started() -> Option<&'static Enclave> {
    ENCLAVE.get()
}

pub struct Enclave {
    pub identity: Identity,
    pub folder: Folder,
    pub cluster: Cluster,
    pub(crate) image: &'static dyn Image,
    pub(crate) platform: Box<dyn Inside>,
    pub(crate) host: Arc<LauncherLink>,
    pub(crate) signer: Signer,
    pub(crate) gate: Gate,
    pub(crate) seats: OpenSessions,
    pub(crate) access: Access,
    pub(crate) audit: Audit,
    pub(crate) logs: OutputLog,
    /// Why the host did not take the log or the audit log at the last try.
    pub(crate) unsealed_records: Mutex<Option<Fault>>,
    pub(crate) given: Given,
    pub(crate) store: OnceLock<Store>,
    /// Set before any evidence is made, or never.
    pub(crate) lowest_cpusvn: OnceLock<CpuSvn>,
    pub(crate) deployments: Mutex<Vec<Deployment>>,
    /// Those of the deployments, for the owner's programs.
    pub(crate) variables: Mutex<BTreeMap<String, String>>,
    /// Of the deploy that is under way, if one is.
    pub(crate) stage: Mutex<Stage>,
    /// Why the last boot could not even begin.
    pub(crate) boot_obstacle: Mutex<Option<Fault>>,
    /// Why `/data` could not be opened. No deploy or restart mends that.
    pub(crate) data_failure: OnceLock<Fault>,
    pub(crate) vitals: Vitals,
    /// Whether it serves its owner without booting the workload.
    pub(crate) is_core_alone: bool,
    pub(crate) run: OnceLock<Run>,
    pub(crate) stdin: Mutex<Option<PipeWriter>>,
    pub(crate) unlocking: Mutex<()>,
    pub(crate) deploying: Mutex<()>,
    /// Held while a workload arrives. An exit waits for it, or a crash loop could not be mended.
    pub(crate) uploading: Mutex<()>,
    /// Set once an exit has been asked for.
    pub(crate) ending: OnceLock<Phase>,
    /// Set once it ends at once, so that a client that comes back waits for the next one.
    pub(crate) aborting: OnceLock<()>,
    pub(crate) stdio: Stdio,
    pub(crate) supervision: Supervision,
    pub(crate) dials: Dials,
    pub(crate) directs: Directs,
    /// The workload's sealed storage, once it has been used.
    pub(crate) storage: Mutex<Option<Arc<SealedTable>>>,
    pub(crate) progress: Progress,
    /// Wakes the thread that seals what waits in memory.
    pub(crate) unsealed: mpsc::SyncSender<()>,
}

impl Enclave {
    /// See [`Inside::needs_locked_memory`].
    pub fn needs_locked_memory(&self) -> bool {
        self.platform.needs_locked_memory()
    }

    /// Nothing is served until [`Enclave::serve`].
    fn start(image: &'static dyn Image) -> Result<&'static Self, Fault> {
        let identity = std::env::var(IDENTITY_VARIABLE).map_err(Fault::host)?;
        let identity = Identity::from_hex(&identity).map_err(Fault::host)?;
        let platform = donjon_platforms::select(identity.platform);
        platform.confine()?;
        let (notices, host) =
            Notices::open(identity.platform.capabilities()).map_err(Fault::host)?;
        let (signer, gate) = (Signer::generate()?, Gate::new()?);
        let (stdio, stdin) = Stdio::capture().map_err(Fault::host)?;
        let (unsealed, work) = mpsc::sync_channel(1);
        let seats = OpenSessions::new(&identity, platform.max_sessions());
        let enclave = ENCLAVE.get_or_init(|| Self {
            cluster: Cluster::default(),
            folder: Folder::default(),
            given: Given::default(),
            unsealed_records: Mutex::default(),
            image,
            platform,
            host: host.into(),
            signer,
            gate,
            seats,
            access: Access::new(&identity),
            audit: Audit::new(audit::JOURNAL_SIZE),
            logs: OutputLog::default(),
            store: OnceLock::new(),
            lowest_cpusvn: OnceLock::new(),
            deployments: Mutex::default(),
            variables: Mutex::default(),
            stage: Stage::Stopping.into(),
            boot_obstacle: Mutex::default(),
            data_failure: OnceLock::new(),
            vitals: Vitals::default(),
            is_core_alone: notices.is_core_alone,
            run: OnceLock::new(),
            stdin: Some(stdin).into(),
            unlocking: Mutex::default(),
            deploying: Mutex::default(),
            uploading: Mutex::default(),
            ending: OnceLock::new(),
            aborting: OnceLock::new(),
            stdio,
            supervision: Supervision::default(),
            dials: Dials::default(),
            directs: Directs::default(),
            storage: Mutex::default(),
            progress: Progress::default(),
            unsealed,
            identity,
        });
        spawn("donjon-host", move || enclave.heed(notices))?;
        spawn("donjon-output", move || {
            loop {
                enclave.stdio.wait_for_output();
                enclave.drain_output();
            }
        })?;
        if enclave.identity.name.is_some() {
            spawn("donjon-sealer", move || enclave.seal_in_background(&work))?;
        }
        Ok(enclave)
    }

    /// Opens the sealed store if there is one, and lets sessions in.
    fn serve(&'static self) -> Result<(), Fault> {
        if self.identity.name.is_some() {
            self.note_own("boot", &self.identity.digest().to_string());
            unlock::unattended(self);
        } else {
            self.enter(CoreState::Running);
        }
        spawn("donjon-gate", move || self.gate.serve(self))
    }

    fn heed(&'static self, mut notices: Notices) {
        loop {
            match notices.receive() {
                Ok(LauncherEvent::Connection(socket)) => self.gate.admit(socket),
                Ok(LauncherEvent::Dialled(socket, ticket)) => self.dialled(ticket, socket.into()),
                Ok(LauncherEvent::Stop) => self.shut_down(Phase::Stopped),
                Ok(LauncherEvent::Abort(fault)) => self.abort(self.as_the_hosts(&fault)),
                Ok(LauncherEvent::Exceeded(fault)) => self.kill_workload(self.as_the_hosts(&fault)),
                Ok(LauncherEvent::Refused(line)) => {
                    self.report_refusal(&Escaped(&line).to_string())
                }
                Ok(LauncherEvent::Contact) => {
                    self.note_contact();
                    // If the launcher has gone, the next notice says so.
                    let _ = self.host.ask(&Ask::Noted);
                }
                Err(_) => self.abort(Fault::interrupted("the launcher has gone")),
            }
        }
    }
}
