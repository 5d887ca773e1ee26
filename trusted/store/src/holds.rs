//! Puts off the removal of the files that a backup has yet to copy.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use donjon_platforms::LauncherLink;
use parking_lot::Mutex;

use crate::disk;

#[derive(Default)]
pub struct Holds(Mutex<BTreeMap<String, Weak<Hold>>>);

/// The file stays for as long as this does.
pub struct Hold {
    host: Arc<LauncherLink>,
    file: String,
    is_discarded: AtomicBool,
}

impl Holds {
    pub fn hold(
        &self,
        host: &Arc<LauncherLink>,
        files: impl Iterator<Item = String>,
    ) -> Vec<Arc<Hold>> {
        let mut held = self.0.lock();
        held.retain(|_, hold| hold.strong_count() > 0);
        let hold = |file: String| {
            held.get(&file).and_then(Weak::upgrade).unwrap_or_else(|| {
                let hold = Arc::new(Hold { host: host.clone(), file, is_discarded: false.into() });
                held.insert(hold.file.clone(), Arc::downgrade(&hold));
                hold
            })
        };
        files.map(hold).collect()
    }

    pub fn is_held(&self, file: &str) -> bool {
        self.0.lock().get(file).is_some_and(|hold| hold.strong_count() > 0)
    }

    /// Removes the file now, or when nothing holds it any more.
    pub fn discard(&self, host: &LauncherLink, file: String) {
        let hold = self.0.lock().get(&file).and_then(Weak::upgrade);
        match hold {
            Some(hold) => hold.is_discarded.store(true, Relaxed),
            None => disk::discard(host, file),
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if *self.is_discarded.get_mut() {
            disk::discard(&self.host, std::mem::take(&mut self.file));
        }
    }
}
