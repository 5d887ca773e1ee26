//! The named enclaves of a server, which outlive their owners' connections and the server itself.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use donjon_protocol::crypto::PublicKey;
use donjon_protocol::fault::Fault;
use donjon_protocol::identity::Name;

use super::Server;
use super::account::Account;
use crate::bundle::{Label, Tree, pinned};
use crate::launcher::{Launcher, SealedFolder, SupervisedBundle};
use crate::standalone::{LABEL, SEALED, restore};
use crate::{Error, Result};

impl Server {
    /// On a thread of the user's own, so that a bundle that is slow to start holds up nobody else.
    pub(super) fn resume_all(self: &Arc<Self>, user: PublicKey) -> Result<()> {
        let account = self.account(user)?;
        let (server, names) = (self.clone(), account.enclaves()?);
        if names.is_empty() {
            return Ok(());
        }
        account.resuming.store(true, Relaxed);
        crate::spawn("resume", move || {
            for name in names {
                if let Err(error) = server.resume(user, &account, &name) {
                    crate::log(format_args!("donjon: cannot resume {name} of {user}: {error}"));
                }
            }
            account.resuming.store(false, Relaxed);
        })
    }

    fn resume(&self, user: PublicKey, account: &Account, name: &Name) -> Result<()> {
        let _changing = account.changing.lock();
        let Some(label) = account.label(name)? else { return Ok(()) };
        let tree = pinned::tree(&self.launcher.trees, &account.enclave(name), &label.identity)?;
        let tree = tree.ok_or(Error::Unusable(
            "its bundle has left the cache; its owner must `start` it".into(),
        ))?;
        self.approve(user, account, &label.identity, Some(&tree))?;
        self.start_named(account, name, label, tree)
    }

    pub(super) fn start_named(
        &self,
        account: &Account,
        name: &Name,
        label: Label,
        tree: Tree,
    ) -> Result<()> {
        let current = account.running.lock().with_workload(name);
        if current.is_some_and(|current| current.label.digest() == label.digest()) {
            return Ok(());
        }
        let folder = account.folder_for(name)?;
        pinned::keep_for_launch(&folder, &label, &tree, &account.disk)?;
        self.stop(account, name);
        let sealed = SealedFolder::open(&folder.join(SEALED), account.disk.clone())?;
        // A failure is ignored, since what a restore has left behind only takes space.
        let _ = restore::tidy(&folder, &account.disk);
        donjon_local_files::save(&folder.join(LABEL), &label)?;
        let supervisor = SupervisedBundle::start(&self.launcher, label, tree, sealed)?;
        account.running.lock().named.insert(name.clone(), supervisor);
        Ok(())
    }

    /// It saves no label, so the next server does not bring the enclave back.
    pub(super) fn start_core_alone(
        &self,
        account: &Account,
        name: &Name,
        label: Label,
        tree: Tree,
    ) -> Result<Arc<SupervisedBundle>> {
        if account.running.lock().with_workload(name).is_some() {
            return Err(Fault::taken(format!("`{name}` has just been started; try again")).into());
        }
        self.stop(account, name);
        let sealed =
            SealedFolder::open(&account.folder_for(name)?.join(SEALED), account.disk.clone())?;
        let launcher = Launcher { is_core_alone: true, ..self.launcher.clone() };
        let supervisor = SupervisedBundle::start(&launcher, label, tree, sealed)?;
        let mut running = account.running.lock();
        running.named.insert(name.clone(), supervisor.clone());
        running.cores_alone.insert(name.clone());
        Ok(supervisor)
    }

    /// Gives the reason if its last changes are lost.
    pub(super) fn stop(&self, account: &Account, name: &Name) -> Option<Fault> {
        let supervisor = account.running.lock().named.get(name).cloned()?;
        supervisor.stop();
        let mut running = account.running.lock();
        running.named.remove(name);
        running.cores_alone.remove(name);
        supervisor.check_saved().err()
    }
}
