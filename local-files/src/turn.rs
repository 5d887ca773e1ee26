//! Has the commands that change one enclave take turns.
//!
//! The lock is the kernel's, on the enclave's folder. So it takes no room on the disk, and ends with
//! its holder.

use std::cell::RefCell;
use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::rc::{Rc, Weak};

use donjon_protocol::identity::Name;

use crate::{At, FileError, Home, if_present, make_folder, names_in, remove_folder};

/// It is released when dropped, even if the program has forked meanwhile.
pub struct Lock(File);

impl Lock {
    pub(crate) fn wait_for(file: File) -> io::Result<Self> {
        loop {
            match file.lock() {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                locked => return locked.map(|()| Self(file)),
            }
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

/// A lock that is held briefly by whoever updates an enclave's mark, whether or not that command
/// has the enclave's turn.
pub fn lock_marks(home: &Home) -> Result<Lock, FileError> {
    let folder = home.path().join("enclaves");
    make_folder(&folder)?;
    File::open(&folder).and_then(Lock::wait_for).at("lock", &folder)
}

thread_local!(static HELD: RefCell<Vec<Weak<LockedFolder>>> = const { RefCell::new(Vec::new()) });

/// The right to change one enclave. A thread that has the turn may take it again.
pub struct Turn(Rc<LockedFolder>);

struct LockedFolder {
    path: PathBuf,
    lock: Lock,
}

impl LockedFolder {
    /// Whether the locked folder is still the one at its path. `rm` may have deleted it, and
    /// `start` may have made another.
    fn is_in_place(&self) -> bool {
        let [locked, named] = [self.lock.0.metadata(), fs::metadata(&self.path)]
            .map(|it| it.ok().map(|it| (it.dev(), it.ino())));
        named.is_some() && locked == named
    }
}

impl Drop for LockedFolder {
    fn drop(&mut self) {
        // This removes only a folder that was made for the lock, and has stayed empty.
        if self.is_in_place() {
            let _ = fs::remove_dir(&self.path);
        }
    }
}

impl Turn {
    /// `before_waiting` is called if another command has the turn.
    pub fn take(
        home: &Home,
        name: &Name,
        before_waiting: impl FnOnce(),
    ) -> Result<Self, FileError> {
        if let Some(turn) = Self::try_take(home, name)? {
            return Ok(turn);
        }
        before_waiting();
        let turn = Self::lock(home, name, |folder| Lock::wait_for(folder).map(Some))?;
        Ok(turn.expect("it has waited"))
    }

    pub fn try_take(home: &Home, name: &Name) -> Result<Option<Self>, FileError> {
        Self::lock(home, name, |folder| match folder.try_lock() {
            Ok(()) => Ok(Some(Lock(folder))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error),
        })
    }

    /// Whether any command has the turn. It neither waits nor writes.
    pub fn is_taken(home: &Home, name: &Name) -> bool {
        let folder = File::open(home.enclave(name));
        folder.is_ok_and(|it| matches!(it.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    fn lock(
        home: &Home,
        name: &Name,
        lock: impl Fn(File) -> io::Result<Option<Lock>>,
    ) -> Result<Option<Self>, FileError> {
        let path = home.enclave(name);
        let is_it = |it: &Rc<LockedFolder>| it.path == path && it.is_in_place();
        if let Some(held) = HELD.with_borrow(|held| held.iter().flat_map(Weak::upgrade).find(is_it))
        {
            return Ok(Some(Self(held)));
        }
        loop {
            make_folder(&path)?;
            let Some(folder) = if_present(File::open(&path)).at("lock", &path)? else { continue };
            let Some(lock) = lock(folder).at("lock", &path)? else { return Ok(None) };
            let locked = Rc::new(LockedFolder { path: path.clone(), lock });
            if locked.is_in_place() {
                HELD.with_borrow_mut(|held| {
                    held.retain(|it| it.strong_count() > 0);
                    held.push(Rc::downgrade(&locked));
                });
                return Ok(Some(Self(locked)));
            }
        }
    }

    /// A copy of the lock's descriptor. If this process is killed, the turn lasts for as long as
    /// another process keeps the copy open.
    pub fn descriptor(&self) -> io::Result<File> {
        self.0.lock.0.try_clone()
    }

    /// Deletes all that this machine has of the enclave.
    pub fn remove_enclave(&self, home: &Home) -> Result<(), FileError> {
        let _no_new_mark = lock_marks(home)?;
        // The label and the record go last, so that `rm` still knows the enclave if it is killed
        // and run again.
        let mut names = names_in(&self.0.path)?;
        names.sort_by_key(|name| ["label", "record"].iter().position(|it| it == name));
        for path in names.iter().map(|name| self.0.path.join(name)) {
            match path.is_dir() {
                true => remove_folder(&path)?,
                false => _ = if_present(fs::remove_file(&path)).at("remove", &path)?,
            }
        }
        remove_folder(&self.0.path)
    }
}
