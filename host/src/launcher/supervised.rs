//! A named bundle that is kept running on its sealed folder.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use donjon_launcher::EnclaveSupervisor;
use parking_lot::Mutex;

use super::{Launcher, SealedFolder};
use crate::bundle::{Label, Tree};
use crate::{Error, Result};

/// The lock's holder may be waiting for a disk that hangs.
const SIZE_LOCK_TIMEOUT: Duration = Duration::from_millis(500);

pub struct SupervisedBundle {
    pub label: Label,
    pub memory_charged: u64,
    supervisor: Arc<EnclaveSupervisor>,
}

impl SupervisedBundle {
    pub fn start(
        launcher: &Launcher,
        label: Label,
        tree: Tree,
        sealed: SealedFolder,
    ) -> Result<Arc<Self>> {
        tree.sync()?;
        let memory_charged = crate::platforms::memory_charged(&label.identity, Some(&tree));
        let name = label.identity.name.clone();
        let name = name.ok_or(Error::Unusable("the bundle has no name".into()))?;
        let (launcher, sealed, wanted) =
            (launcher.clone(), Arc::new(Mutex::new(sealed)), label.clone());
        // A weak reference, so that the folder is unlocked once the supervising has ended.
        let watched = Arc::downgrade(&sealed);
        let size = move || Some(watched.upgrade()?.try_lock_for(SIZE_LOCK_TIMEOUT)?.size());
        let boot = move || launcher.start(launcher.set_up(&wanted, &tree)?, Some(sealed.clone()));
        let supervisor = EnclaveSupervisor::start(name, boot, move || size().unwrap_or(0))?;
        Ok(Arc::new(Self { label, memory_charged, supervisor }))
    }
}

impl Deref for SupervisedBundle {
    type Target = EnclaveSupervisor;

    fn deref(&self) -> &EnclaveSupervisor {
        &self.supervisor
    }
}
