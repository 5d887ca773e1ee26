//! Keeps keys out of swap.
//!
//! A key lies in many places: the sealed table, the session that brought it, and numbers that the
//! library derives and does not show. So the heap as a whole is locked, as far as the limit allows.

#![allow(unsafe_code)]

use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::mm::{MlockFlags, mlock_with};
use rustix::process::{Resource, getrlimit};

/// The usual limit on locked memory. More would count against a small `--memory`.
const MOST: u64 = 8 << 20;
/// Left for what the heap has already, its padding, and the platform's own keys.
const SPARE: u64 = 512 << 10;

static LOCKED: AtomicUsize = AtomicUsize::new(0);

/// Locks the start of the heap, where glibc puts every allocation until that part is full. Pages
/// count as resident only once they are used. Call it before any thread starts.
pub fn lock_heap() {
    // One heap for all threads, which serves large blocks too and never shrinks.
    let settings = [
        (libc::M_ARENA_MAX, 1),
        (libc::M_MMAP_THRESHOLD, MOST as i32),
        (libc::M_TRIM_THRESHOLD, -1),
    ];
    for (setting, value) in settings {
        // SAFETY: these settings only choose where later allocations come from.
        unsafe { libc::mallopt(setting, value) };
    }
    let limit = getrlimit(Resource::Memlock).current.unwrap_or(MOST).min(MOST);
    // This makes the heap grow, and leaves the new space free.
    drop(std::hint::black_box(Vec::<u8>::with_capacity(limit.saturating_sub(SPARE) as usize)));
    // SAFETY: both calls only report. The heap ends at the break.
    let (end, size) = unsafe { (libc::sbrk(0), libc::mallinfo().arena as usize) };
    // SAFETY: the range is the heap, and locking changes none of its bytes.
    let locked = unsafe { mlock_with(end.wrapping_byte_sub(size), size, MlockFlags::ONFAULT) };
    LOCKED.store(locked.map_or(0, |()| size), Ordering::Relaxed);
}

pub fn locked_bytes() -> u64 {
    LOCKED.load(Ordering::Relaxed) as u64
}
