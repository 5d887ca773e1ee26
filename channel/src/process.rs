//! The process's id without a system call, which would take a tenth of a warm call.

use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU32};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

const PAGE: usize = 4096;

/// A page that the kernel clears in a forked child, however the fork was made.
static CACHE: AtomicPtr<AtomicU32> = AtomicPtr::new(ptr::null_mut());

pub fn process_id() -> u32 {
    let Some(cache) = cache() else { return std::process::id() };
    if cache.load(Relaxed) == 0 {
        cache.store(std::process::id(), Relaxed);
    }
    cache.load(Relaxed)
}

/// It takes no lock, which a fork could catch held.
fn cache() -> Option<&'static AtomicU32> {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the page is new and zeroed, and once it is published it is never unmapped.
    unsafe {
        if CACHE.load(Acquire).is_null() {
            let page = mm::mmap_anonymous(ptr::null_mut(), PAGE, access, MapFlags::PRIVATE).ok()?;
            let is_kept = mm::madvise(page, PAGE, Advice::LinuxWipeOnFork).is_ok()
                && CACHE.compare_exchange(ptr::null_mut(), page.cast(), AcqRel, Acquire).is_ok();
            if !is_kept {
                let _ = mm::munmap(page, PAGE);
            }
        }
        CACHE.load(Acquire).as_ref()
    }
}
