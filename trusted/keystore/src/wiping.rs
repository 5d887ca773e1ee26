//! Wipes memory as it is freed.
//!
//! A key passes through buffers that do not know of it: TLS records, the session's inbox, and
//! vectors that grow while it is encoded. Without this, a deleted key would live on in those.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

/// Twice the largest sealed record. A larger block is a caller's message, which may be mostly
/// untouched pages: wiping those would count against the memory limit.
const LARGEST: usize = 4 << 20;

/// Larger than a TLS connection's state and its ticket, and smaller than its buffers.
const LARGEST_WITH_SECRETS: usize = 4 << 10;

thread_local!(static LIMIT: Cell<usize> = const { Cell::new(LARGEST) });

/// For `#[global_allocator]`.
pub struct WipingHeap;

impl WipingHeap {
    /// Stops wiping the large blocks that this thread frees. It is for a thread that moves bulk
    /// data, and meets private keys only inside aws-lc, which wipes its own memory. The secrets of
    /// the thread's sessions are still wiped.
    pub fn spare_large_blocks() {
        LIMIT.set(LARGEST_WITH_SECRETS);
    }
}

fn is_wiped(layout: Layout) -> bool {
    layout.size() <= LIMIT.get()
}

// SAFETY: every block is the system allocator's, and each call passes its own contract on.
unsafe impl GlobalAlloc for WipingHeap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the contract is the same.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        if !is_wiped(layout) {
            // SAFETY: the block is the system allocator's, and the contract is the same.
            return unsafe { System.realloc(block, layout, size) };
        }
        // SAFETY: by the contract of `realloc`, the new size is not zero and fits this alignment.
        let moved =
            unsafe { System.alloc(Layout::from_size_align_unchecked(size, layout.align())) };
        if !moved.is_null() {
            // SAFETY: the blocks are distinct, and both hold the smaller size.
            unsafe { moved.copy_from_nonoverlapping(block, size.min(layout.size())) };
            // SAFETY: the block has this layout, and the caller gives it up on success.
            unsafe { self.dealloc(block, layout) };
        }
        moved
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        if is_wiped(layout) {
            // SAFETY: the block has this size, and is ours until it is freed.
            unsafe { libc::explicit_bzero(block.cast(), layout.size()) };
        }
        // SAFETY: the block is the system allocator's, and the contract is the same.
        unsafe { System.dealloc(block, layout) }
    }
}
