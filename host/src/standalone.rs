//! A host for one named enclave: `donjon launch`, and the process behind a local `start`.

pub mod restore;

use std::fs::{self, Permissions};
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};

use donjon_launcher::frontend::{self, DeadlineStream, Handler};
use donjon_local_files::At;
use donjon_protocol::crypto::{Nonce, PublicKey};
use donjon_protocol::fault::Fault;
use donjon_protocol::hosting::{EnclaveStatus, Response, Restore, Task};
use donjon_protocol::identity::Name;
use parking_lot::Mutex;

use self::restore::StagedRestore;
use crate::bundle::{Label, Tree, pinned};
use crate::launcher::{Launcher, Quota, SealedFolder, SupervisedBundle};
use crate::{Error, Result};

/// The names, in an enclave's folder, of the label of its bundle and of its sealed state.
pub const LABEL: &str = "label";
pub const SEALED: &str = "sealed";

pub struct StandaloneHost {
    launcher: Launcher,
    label: Label,
    tree: Tree,
    /// A restore replaces it.
    supervisor: Mutex<Arc<SupervisedBundle>>,
    /// Held throughout a restore.
    restoring: Mutex<()>,
    /// Whether it has been stopped for good. Held while the enclave is stopped or replaced.
    is_stopped: Mutex<bool>,
    folder: PathBuf,
    stopped: mpsc::Sender<()>,
}

impl StandaloneHost {
    /// Sends on `stopped` once an order has stopped the enclave.
    pub fn start(
        launcher: &Launcher,
        label: Label,
        tree: Tree,
        listener: Option<OwnedFd>,
        stopped: mpsc::Sender<()>,
    ) -> Result<Arc<Self>> {
        let name = label.identity.name.as_ref();
        let folder =
            launcher.home.enclave(name.ok_or(Error::Unusable("the bundle has no name".into()))?);
        let sealed = SealedFolder::open(&folder.join(SEALED), Quota::unlimited())?;
        // A failure is ignored, since what a restore has left behind only takes space.
        let _ = restore::tidy(&folder, &Quota::unlimited());
        pinned::keep_for_launch(&folder, &label, &tree, &Quota::unlimited())?;
        donjon_local_files::save(&folder.join(LABEL), &label)?;
        let supervisor =
            SupervisedBundle::start(launcher, label.clone(), tree.clone(), sealed)?.into();
        let socket = bind(&folder).at("listen in", &folder)?;
        let host = Arc::new(Self {
            launcher: launcher.clone(),
            label,
            tree,
            supervisor,
            restoring: Mutex::default(),
            is_stopped: Mutex::default(),
            folder,
            stopped,
        });
        frontend::serve(
            socket.into(),
            Arc::new(SocketHandler { host: host.clone(), private: true }),
        )?;
        if launcher.is_core_alone {
            return Ok(host);
        }
        let callers = host.folder.join(donjon_local_files::CALLERS);
        let for_callers = bind_for_callers(&callers).at("listen in", &callers)?;
        for listener in listener.into_iter().chain([for_callers.into()]) {
            frontend::serve(
                listener,
                Arc::new(SocketHandler { host: host.clone(), private: false }),
            )?;
        }
        Ok(host)
    }

    fn supervisor(&self) -> Arc<SupervisedBundle> {
        self.supervisor.lock().clone()
    }

    /// Fails if the workload had to be killed, or not all its changes were stored. Only the first
    /// call reports that.
    pub fn stop(&self) -> std::result::Result<(), Fault> {
        let mut is_stopped = self.is_stopped.lock();
        if std::mem::replace(&mut *is_stopped, true) {
            return Ok(());
        }
        let supervisor = self.supervisor();
        supervisor.stop();
        supervisor.check_saved()
    }

    fn status(&self) -> Response {
        Response::EnclaveStatus(match self.launcher.is_core_alone {
            true => EnclaveStatus::STOPPED,
            false => self.supervisor().status(),
        })
    }

    fn check_name(&self, name: &Name) -> std::result::Result<(), Fault> {
        match self.label.identity.name.as_ref() == Some(name) {
            true => Ok(()),
            false => Err(Fault::refused(format!("the enclave at this address is not `{name}`"))),
        }
    }

    fn restore(&self, order: &Restore, client: &TcpStream) -> Result<Response> {
        let (_one_at_a_time, mut source) =
            (self.restoring.lock(), DeadlineStream::for_upload(client));
        let identity = &self.label.identity;
        if source.receive_label::<Label>(order.label)?.identity != *identity {
            return Err(Fault::failed(
                "this host runs another bundle, by `donjon launch`; add --out BUNDLE, have its \
                 operator launch that, and then restore again",
            )
            .into());
        }
        frontend::respond(client, &Response::Done).map_err(Fault::failed)?;
        let mut incoming = StagedRestore::begin(&self.folder, identity, order, Quota::unlimited())?;
        incoming.receive(&mut source)?;

        let is_stopped = self.is_stopped.lock();
        if *is_stopped {
            return Err(Fault::interrupted("the host is shutting down").into());
        }
        self.supervisor().stop();
        let placed = incoming.put_in_place();
        let started =
            SealedFolder::open(&self.folder.join(SEALED), Quota::unlimited()).and_then(|sealed| {
                SupervisedBundle::start(
                    &self.launcher,
                    self.label.clone(),
                    self.tree.clone(),
                    sealed,
                )
            });
        match started {
            Ok(supervisor) => *self.supervisor.lock() = supervisor,
            Err(error) => {
                crate::log(format_args!("donjon: cannot start again after a restore: {error}"));
                let _ = self.stopped.send(());
                return Err(error);
            }
        }
        placed.map(|()| self.status())
    }

    fn confirm_restore(&self, id: Nonce) -> std::result::Result<Response, Fault> {
        let _none_under_way = self.restoring.lock();
        restore::confirm(&self.folder, id).map(|()| self.status())
    }
}

/// The sealed folder's lock is held, so any socket that is there is a dead one.
fn bind(folder: &Path) -> std::io::Result<UnixListener> {
    donjon_local_files::with_socket(folder, |socket| {
        donjon_local_files::if_present(std::fs::remove_file(socket))?;
        UnixListener::bind(socket)
    })
}

/// The parent folders keep other users out. The modes here are wide, so that a server that has
/// opened this folder can still connect after it has dropped its privileges.
fn bind_for_callers(folder: &Path) -> std::io::Result<UnixListener> {
    fs::create_dir_all(folder)?;
    fs::set_permissions(folder, Permissions::from_mode(0o711))?;
    let listener = bind(folder)?;
    fs::set_permissions(folder.join("socket"), Permissions::from_mode(0o666))?;
    Ok(listener)
}

struct SocketHandler {
    host: Arc<StandaloneHost>,
    /// Whether only the host's own user can reach the socket. That user may give any order, since
    /// it could just as well send a signal.
    private: bool,
}

impl Handler for SocketHandler {
    fn host_key(&self) -> PublicKey {
        self.host.launcher.key.public()
    }

    /// The name is not checked here. The enclave's evidence shows the client whether it is the
    /// right one.
    fn connect(
        &self,
        _: Option<PublicKey>,
        _: &Name,
        client: &TcpStream,
    ) -> std::result::Result<(), Fault> {
        self.host.supervisor().admit(client)
    }

    fn order(
        &self,
        user: PublicKey,
        task: Task,
        client: &TcpStream,
    ) -> std::result::Result<Option<Response>, Fault> {
        let host = &*self.host;
        let StandaloneHost { label, folder, stopped, .. } = host;
        if !self.private && user != label.identity.owner {
            return Err(Fault::refused("only the enclave's owner may give this host orders"));
        }
        let remove = match &task {
            Task::Inspect(name) => {
                return host.check_name(name).map(|()| Some(host.status()));
            }
            Task::Restore(order) => {
                return host.restore(order, client).map(Some).map_err(Error::into_fault);
            }
            Task::Restored(name, id) => {
                host.check_name(name)?;
                return host.confirm_restore(*id).map(Some);
            }
            Task::Stop(name) => host.check_name(name).map(|()| false)?,
            Task::Remove(name) => host.check_name(name).map(|()| true)?,
            Task::Launch(_) | Task::LaunchCore(_) => {
                return Err(Fault::failed(
                    "this host runs one bundle, by `donjon launch`; \
                     give its operator a new one from `donjon pack`",
                ));
            }
        };
        let _ = host.stop();
        let ended = match remove {
            true => remove_state(folder).map_err(Fault::host),
            false => host.supervisor().check_saved(),
        };
        let _ = frontend::respond(client, &ended.map_or_else(Response::Fault, |()| Response::Done));
        let _ = stopped.send(());
        Ok(None)
    }
}

fn remove_state(folder: &Path) -> Result<()> {
    donjon_local_files::remove_folder(&folder.join(SEALED))?;
    donjon_local_files::remove_folder(&folder.join(pinned::FOLDER))?;
    Ok(donjon_local_files::if_present(std::fs::remove_file(folder.join(LABEL)))
        .map(drop)
        .at("remove", folder)?)
}
