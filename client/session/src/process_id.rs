//! The process's id, cached.
//!
//! A session checks the id before each request, so that a forked child never uses its parent's
//! keys. A system call for that would take a tenth of the time of a request over the ring.

use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU32};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

const PAGE: usize = 4096;

/// Points to a page that holds the id. The kernel zeroes that page in a forked child, however the
/// fork was made.
static CACHE: AtomicPtr<AtomicU32> = AtomicPtr::new(ptr::null_mut());

pub fn process_id() -> u32 {
    let Some(cache) = cache() else { return std::process::id() };
    if cache.load(Relaxed) == 0 {
        cache.store(std::process::id(), Relaxed);
    }
    cache.load(Relaxed)
}

/// This takes no lock, since a child could inherit it while another thread holds it.
fn cache() -> Option<&'static AtomicU32> {
    if CACHE.load(Acquire).is_null() {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses an address that is free.
        let page =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), PAGE, access, MapFlags::PRIVATE) }.ok()?;
        // SAFETY: the page is new, and will hold only the id, for which zero means "not known".
        let is_wiped = unsafe { mm::madvise(page, PAGE, Advice::LinuxWipeOnFork) }.is_ok();
        if !is_wiped
            || CACHE.compare_exchange(ptr::null_mut(), page.cast(), AcqRel, Acquire).is_err()
        {
            // SAFETY: the page was not published, so nothing else points to it.
            let _ = unsafe { mm::munmap(page, PAGE) };
        }
    }
    // SAFETY: the pointer is null, or leads to a page that began as zeros and is never unmapped.
    unsafe { CACHE.load(Acquire).as_ref() }
}
