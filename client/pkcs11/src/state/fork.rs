//! What a child inherits: tokens, logins, sessions and objects, but no connection and no held lock.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::MutexGuard;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use super::module::{self, ModuleState};

/// Work that lasts longer is waiting for a store, and holds no lock meanwhile.
const PATIENCE: Duration = Duration::from_secs(1);

static POSTPONEMENTS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static HELD: Cell<Option<ManuallyDrop<MutexGuard<'static, ModuleState>>>> = const { Cell::new(None) };
}

/// Makes forks wait for work that may take the locks of the libraries below, as a handshake does.
pub fn postponed_during<T>(work: impl FnOnce() -> T) -> T {
    struct Postponement;
    impl Drop for Postponement {
        fn drop(&mut self) {
            POSTPONEMENTS.fetch_sub(1, Ordering::Release);
        }
    }

    let _postponement = {
        // None begins while a fork is under way.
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

/// Connections are closed now, before the child can give their descriptors' numbers another use.
pub extern "C" fn child() {
    POSTPONEMENTS.store(0, Ordering::Relaxed);
    if let Some(mut module) = HELD.take().map(ManuallyDrop::into_inner) {
        module.enter_child();
    }
}
