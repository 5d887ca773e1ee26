//! A host for one named enclave: `donjon launch`, and the process behind a local `start`.

use std::fs::{self, Permissions};
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};

use donjon_home::At;
use donjon_protocol::crypto::PublicKey;
use donjon_protocol::fault::Fault;
use donjon_protocol::identity::Name;
use donjon_protocol::lobby::{Response, Task};

use crate::bundle::{Label, Tree, pinned};
use crate::launcher::{Launcher, Quota, Supervisor, Vault};
use crate::lobby::{self, Desk};
use crate::{Error, Result};

/// In an enclave's folder: what runs there, and its state.
pub const LABEL: &str = "label";
pub const SEALED: &str = "sealed";

pub struct Resident {
    supervisor: Arc<Supervisor>,
    host: PublicKey,
    folder: PathBuf,
    stopped: mpsc::Sender<()>,
}

impl Resident {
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
        let vault = Vault::open(&folder.join(SEALED), Quota::unlimited())?;
        pinned::keep_for_launch(&folder, &label, &tree, &Quota::unlimited())?;
        donjon_home::save(&folder.join(LABEL), &label)?;
        let supervisor = Supervisor::start(launcher, label, tree, vault)?;
        let socket = bind(&folder).at("listen in", &folder)?;
        let resident = Arc::new(Self { supervisor, host: launcher.key.public(), folder, stopped });
        lobby::serve(
            socket.into(),
            Arc::new(Entrance { resident: resident.clone(), private: true }),
        )?;
        let callers = resident.folder.join(donjon_home::CALLERS);
        let for_callers = bind_for_callers(&callers).at("listen in", &callers)?;
        for listener in listener.into_iter().chain([for_callers.into()]) {
            lobby::serve(
                listener,
                Arc::new(Entrance { resident: resident.clone(), private: false }),
            )?;
        }
        Ok(resident)
    }

    pub fn stop(&self) {
        self.supervisor.stop();
    }

    fn check_name(&self, name: &Name) -> std::result::Result<(), Fault> {
        match self.supervisor.label.identity.name.as_ref() == Some(name) {
            true => Ok(()),
            false => Err(Fault::refused(format!("the enclave at this address is not `{name}`"))),
        }
    }
}

/// The sealed folder's lock is held, so any socket that is there is a dead one.
fn bind(folder: &Path) -> std::io::Result<UnixListener> {
    donjon_home::with_socket(folder, |socket| {
        donjon_home::if_present(std::fs::remove_file(socket))?;
        UnixListener::bind(socket)
    })
}

/// The folders above keep other users out. But a server that has opened this one still gets in
/// after it has dropped its privileges.
fn bind_for_callers(folder: &Path) -> std::io::Result<UnixListener> {
    fs::create_dir_all(folder)?;
    fs::set_permissions(folder, Permissions::from_mode(0o711))?;
    let listener = bind(folder)?;
    fs::set_permissions(folder.join("socket"), Permissions::from_mode(0o666))?;
    Ok(listener)
}

struct Entrance {
    resident: Arc<Resident>,
    /// Only the host's own user can reach it, who could as well send a signal.
    private: bool,
}

impl Desk for Entrance {
    fn host_key(&self) -> PublicKey {
        self.resident.host
    }

    /// Whether this is the enclave that the visitor wants is for its evidence to show.
    fn visit(
        &self,
        _: Option<PublicKey>,
        _: &Name,
        client: &TcpStream,
    ) -> std::result::Result<(), Fault> {
        self.resident.supervisor.admit(client)
    }

    fn order(
        &self,
        user: PublicKey,
        task: Task,
        client: &TcpStream,
    ) -> std::result::Result<Option<Response>, Fault> {
        let Resident { supervisor, folder, stopped, .. } = &*self.resident;
        if !self.private && user != supervisor.label.identity.owner {
            return Err(Fault::refused("only the enclave's owner may give this host orders"));
        }
        let remove = match &task {
            Task::Inspect(name) => {
                return self
                    .resident
                    .check_name(name)
                    .map(|()| Some(Response::Standing(supervisor.standing())));
            }
            Task::Stop(name) => self.resident.check_name(name).map(|()| false)?,
            Task::Remove(name) => self.resident.check_name(name).map(|()| true)?,
            Task::Launch(_) => {
                return Err(Fault::failed(
                    "this host runs one bundle, by `donjon launch`; \
                     give its operator a new one from `donjon pack`",
                ));
            }
        };
        supervisor.stop();
        let ended = match remove {
            true => remove_state(folder).map_err(Fault::host),
            false => supervisor.check_saved(),
        };
        let _ = lobby::respond(client, &ended.map_or_else(Response::Fault, |()| Response::Done));
        let _ = stopped.send(());
        Ok(None)
    }
}

fn remove_state(folder: &Path) -> Result<()> {
    donjon_home::remove_folder(&folder.join(SEALED))?;
    donjon_home::remove_folder(&folder.join(pinned::FOLDER))?;
    Ok(donjon_home::if_present(std::fs::remove_file(folder.join(LABEL)))
        .map(drop)
        .at("remove", folder)?)
}
