//! The image's own memory. It comes from the C library's heap, as a library's does, until a crash.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

const PAGE: usize = 4 << 10;
/// From this size on, faulting a block in page by page costs more than decrypting into it.
const LARGE: usize = 4 << 20;

#[global_allocator]
static HEAP: CrashSafeHeap = CrashSafeHeap { is_abandoned: AtomicBool::new(false) };

struct CrashSafeHeap {
    is_abandoned: AtomicBool,
}

/// Left alone, glibc makes eight heaps for each core, and each keeps the most that it ever held. As
/// sessions come and go, an enclave would grow for hours. Call it before any thread starts.
pub fn share_among_threads() {
    // SAFETY: the setting only chooses where later allocations come from.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
}

/// A crash may have left the heap damaged or locked. For the moments that the process still has,
/// blocks come from the kernel and are never freed.
pub fn abandon() {
    HEAP.is_abandoned.store(true, SeqCst);
}

// SAFETY: a block is either the system allocator's, or fresh pages that nothing frees. The flag is
// never cleared, so fresh pages never reach the system allocator.
unsafe impl GlobalAlloc for CrashSafeHeap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        match self.is_abandoned.load(SeqCst) {
            true => fresh_pages(layout),
            // SAFETY: the contract is the same.
            false => advised(unsafe { System.alloc(layout) }, layout.size()),
        }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        match self.is_abandoned.load(SeqCst) {
            true => fresh_pages(layout),
            // SAFETY: the contract is the same.
            false => advised(unsafe { System.alloc_zeroed(layout) }, layout.size()),
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        if !self.is_abandoned.load(SeqCst) {
            // SAFETY: the contract is the same.
            return advised(unsafe { System.realloc(block, layout, size) }, size);
        }
        // SAFETY: by the contract of `realloc`, the new size is valid for this alignment.
        let moved = fresh_pages(unsafe { Layout::from_size_align_unchecked(size, layout.align()) });
        if !moved.is_null() {
            // SAFETY: the blocks are distinct, and both hold the smaller size.
            unsafe { moved.copy_from_nonoverlapping(block, size.min(layout.size())) };
        }
        moved
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        if !self.is_abandoned.load(SeqCst) {
            // SAFETY: the contract is the same.
            unsafe { System.dealloc(block, layout) }
        }
    }
}

fn fresh_pages(layout: Layout) -> *mut u8 {
    let (access, kind) =
        (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: the mapping is new.
    let pages = unsafe { libc::mmap(null_mut(), layout.size(), access, kind, -1, 0) };
    if pages == libc::MAP_FAILED || layout.align() > PAGE { null_mut() } else { pages.cast() }
}

/// Asks for huge pages for a large block. The advice covers the block's whole mapping, so that the
/// block can still grow.
fn advised(block: *mut u8, size: usize) -> *mut u8 {
    if size >= LARGE && !block.is_null() {
        let lead = block.addr() % PAGE;
        // SAFETY: the block is the C library's, and the advice changes no contents.
        unsafe {
            let length = lead + libc::malloc_usable_size(block.cast());
            libc::madvise(block.wrapping_sub(lead).cast(), length, libc::MADV_HUGEPAGE);
        }
    }
    block
}
