//! What a child inherits: tokens, logins, sessions and objects, but no connection and no held lock.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::MutexGuard;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use super::module::{self, ModuleState};

/// How long a fork is postponed at most. Work that lasts longer is waiting for a store, and holds
/// no lock meanwhile.
const PATIENCE: Duration = Duration::from_secs(1);

static POSTPONEMENTS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static HELD: Cell<Option<ManuallyDrop<MutexGuard<'static, ModuleState>>>> = const { Cell::new(None) };
}

/// Postpones forks during `work`. It is for work that may take a lock inside a library, as a
/// handshake does, because a child would inherit that lock held.
pub fn postponed_during<T>(work: impl FnOnce() -> T) -> T {
    struct Postponement;
    impl Drop for Postponement {
        fn drop(&mut self) {
            POSTPONEMENTS.fetch_sub(1, Ordering::Release);
        }
    }

    let _postponement = {
        // A fork holds this lock, so no such work begins while one is under way.
        let _module = module::lock_unchecked();
        POSTPONEMENTS.fetch_add(1, Ordering::Relaxed);
        Postponement
    };
    work()
}

pub extern "C" fn prepare() {
    HELD.set(Some(ManuallyDrop::new(module::lock_unchecked())));
    let start = Instant::now();
    while POSTPONEMENTS.load(Ordering::Acquire) > 0 && start.elapsed() < PATIENCE {
        std::thread::sleep(Duration::from_micros(200));
    }
}

pub extern "C" fn parent() {
    drop(HELD.take().map(ManuallyDrop::into_inner));
}

/// Closes the connections at once, before the child can reuse their descriptors' numbers.
pub extern "C" fn child() {
    POSTPONEMENTS.store(0, Ordering::Relaxed);
    if let Some(mut module) = HELD.take().map(ManuallyDrop::into_inner) {
        module.enter_child();
    }
}
