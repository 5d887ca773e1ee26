//! Lua's allocator, which keeps to the memory limit.
//!
//! Lua says how large a block is when it frees it, and runs on one thread at a time. So small
//! blocks need no header and no lock: they are cut from pages that each hold one size.

use std::ffi::c_void;
use std::ptr::{self, null_mut};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::MainThread;
use super::interrupt::{self, Limit};

const STEP: usize = 16;
const LARGEST_SMALL: usize = 512;
const PAGE: usize = 32 << 10;
/// How much is mapped at a time.
const SEGMENT: usize = 32 * PAGE;
const HEADER: usize = size_of::<HeapPage>().next_multiple_of(STEP);

static LIMIT: AtomicUsize = AtomicUsize::new(0);

/// Calls come on many threads. With one arena, memory that one thread has freed serves the next.
pub fn share_one_arena() {
    // SAFETY: it only sets a parameter.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
}

/// Whether, after a collection, too little is left to work in.
pub fn is_full(main: MainThread) -> bool {
    let mut heap = null_mut();
    // SAFETY: the state's allocator has a `LuaHeap`, which is idle, and its spare pages are mapped.
    unsafe {
        mlua::ffi::lua_getallocf(main.0, &mut heap);
        let LuaHeap { available, spare, .. } = *heap.cast::<LuaHeap>();
        let spare = std::iter::successors(spare.as_ref(), |page| page.next.as_ref());
        available + spare.count() * PAGE < LIMIT.load(Relaxed) / 4
    }
}

/// How much the heap has from the system.
pub fn taken(main: MainThread) -> usize {
    let mut heap = null_mut();
    // SAFETY: the state's allocator has a `LuaHeap`, which is idle.
    unsafe {
        mlua::ffi::lua_getallocf(main.0, &mut heap);
        LIMIT.load(Relaxed) - (*heap.cast::<LuaHeap>()).available
    }
}

pub struct LuaHeap {
    /// For each size, the pages that have a free block, as a doubly linked list.
    open: [*mut HeapPage; LARGEST_SMALL / STEP + 1],
    /// Pages that hold nothing, linked by `next`.
    spare: *mut HeapPage,
    /// The part of the last segment that has not been used.
    fresh: std::ops::Range<*mut u8>,
    /// How much more may be taken from the system.
    available: usize,
    /// How much has been freed that the C library may not have returned to the system.
    retained: usize,
    /// Whether the last request was refused. Lua then collects its garbage, and asks again.
    refused: bool,
}

struct HeapPage {
    /// Free blocks, each of which holds the address of the next. Null in a page that is full.
    free: *mut *mut u8,
    used: usize,
    previous: *mut HeapPage,
    next: *mut HeapPage,
}

/// A `lua_Alloc`.
///
/// # Safety
/// `heap` is a `LuaHeap` that no other thread is using. `block` is null, or one of its blocks,
/// of size `old`.
pub unsafe extern "C" fn allocate(
    heap: *mut c_void,
    block: *mut c_void,
    old: usize,
    new: usize,
) -> *mut c_void {
    // SAFETY: by the contract above.
    unsafe {
        let (heap, block) = (&mut *heap.cast::<LuaHeap>(), block.cast::<u8>());
        if new == 0 {
            if !block.is_null() {
                heap.give_back(block, old);
            }
            return null_mut();
        }
        let result = if block.is_null() { heap.take(new) } else { heap.resize(block, old, new) };
        if std::mem::replace(&mut heap.refused, result.is_null()) && result.is_null() {
            out_of_memory(new);
        }
        result.cast()
    }
}

/// A request that could never be met is an error that the script may catch, as in `lua`.
#[cold]
fn out_of_memory(request: usize) {
    if request <= LIMIT.load(Relaxed) {
        interrupt::stop_here(Limit::Memory);
    }
}

fn class(size: usize) -> usize {
    size.wrapping_add(STEP - 1) / STEP
}

impl LuaHeap {
    /// Leaves some of the enclave's `memory` to the core, to the C library and to requests.
    pub fn within(memory: usize) -> Self {
        let available = memory - (memory / 2).min((32 << 20) + memory / 8);
        LIMIT.store(available, Relaxed);
        let fresh = null_mut()..null_mut();
        Self {
            open: [null_mut(); _],
            spare: null_mut(),
            fresh,
            available,
            retained: 0,
            refused: false,
        }
    }

    #[inline(always)]
    fn take(&mut self, size: usize) -> *mut u8 {
        if size > LARGEST_SMALL {
            // SAFETY: a null block is a new one.
            return unsafe { self.resize_large(null_mut(), 0, size) };
        }
        let mut page = self.open[class(size)];
        if page.is_null() {
            page = self.open_page(class(size));
            if page.is_null() {
                return null_mut();
            }
        }
        // SAFETY: an open page has a free block.
        unsafe {
            let block = (*page).free;
            (*page).free = block.read().cast();
            (*page).used = (*page).used.wrapping_add(1);
            if (*page).free.is_null() {
                self.unlink(page, class(size));
            }
            block.cast()
        }
    }

    /// # Safety
    /// `block` is one of this heap's, of this size.
    #[inline(always)]
    unsafe fn give_back(&mut self, block: *mut u8, size: usize) {
        // SAFETY: a small block lies in an aligned page, and a large one is the C library's.
        unsafe {
            if size > LARGEST_SMALL {
                self.available += size;
                self.retained = self.retained.saturating_add(size);
                return libc::free(block.cast());
            }
            let page = block.map_addr(|address| address & !(PAGE - 1)).cast::<HeapPage>();
            let was_full = (*page).free.is_null();
            block.cast::<*mut u8>().write((*page).free.cast());
            (*page).free = block.cast();
            (*page).used = (*page).used.wrapping_sub(1);
            if was_full {
                self.link(page, class(size));
            } else if (*page).used == 0 && !((*page).previous.is_null() && (*page).next.is_null()) {
                // The last open page of a size is kept. Otherwise a single block that comes and
                // goes would set up a page each time.
                self.unlink(page, class(size));
                (*page).next = std::mem::replace(&mut self.spare, page);
            }
        }
    }

    /// # Safety
    /// `block` is one of this heap's, of size `old`.
    unsafe fn resize(&mut self, block: *mut u8, old: usize, new: usize) -> *mut u8 {
        // SAFETY: by the contract above; both blocks hold the smaller size.
        unsafe {
            if old.min(new) > LARGEST_SMALL {
                return self.resize_large(block, old, new);
            } else if old.max(new) <= LARGEST_SMALL && class(old) == class(new) {
                return block;
            }
            let moved = self.take(new);
            if !moved.is_null() {
                ptr::copy_nonoverlapping(block, moved, old.min(new));
                self.give_back(block, old);
            }
            moved
        }
    }

    /// # Safety
    /// `block` is null and `old` is zero, or it is a large block of that size.
    #[inline(never)]
    unsafe fn resize_large(&mut self, block: *mut u8, old: usize, new: usize) -> *mut u8 {
        while self.available + old < new && !self.spare.is_null() {
            // SAFETY: a spare page is mapped, and nothing else refers to it.
            unsafe {
                let page = self.spare;
                self.spare = (*page).next;
                libc::munmap(page.cast(), PAGE);
            }
            self.available += PAGE;
        }
        let Some(available) = (self.available + old).checked_sub(new) else { return null_mut() };
        if new >= SEGMENT {
            self.trim(new);
        }
        // SAFETY: by the contract above.
        let block = unsafe { libc::realloc(block.cast(), new) };
        if !block.is_null() {
            self.available = available;
        }
        block.cast()
    }

    #[inline(never)]
    fn open_page(&mut self, class: usize) -> *mut HeapPage {
        let page = if self.spare.is_null() { self.fresh_page() } else { self.spare };
        if page.is_null() {
            return page;
        }
        // SAFETY: the page is unused, and each block ends within it.
        unsafe {
            if page == self.spare {
                self.spare = (*page).next;
            }
            let (size, mut free) = (class * STEP, null_mut());
            for index in (0..(PAGE - HEADER) / size).rev() {
                let block = page.byte_add(HEADER + index * size).cast::<*mut u8>();
                block.write(free);
                free = block.cast();
            }
            page.write(HeapPage {
                free: free.cast(),
                used: 0,
                previous: null_mut(),
                next: null_mut(),
            });
            self.link(page, class);
        }
        page
    }

    /// The launcher counts the free memory that the C library keeps, so that memory is returned to
    /// the system before it could exceed the limit.
    fn trim(&mut self, wanted: usize) {
        if self.retained.saturating_add(wanted) > self.available && self.retained > SEGMENT {
            self.retained = 0;
            // SAFETY: it has no preconditions.
            unsafe { libc::malloc_trim(0) };
        }
    }

    fn fresh_page(&mut self) -> *mut HeapPage {
        if self.available < PAGE {
            return null_mut();
        }
        if self.fresh.is_empty() {
            self.trim(SEGMENT);
            let access = libc::PROT_READ | libc::PROT_WRITE;
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
            // SAFETY: a new mapping disturbs nothing.
            let start = unsafe { libc::mmap(null_mut(), SEGMENT + PAGE, access, flags, -1, 0) };
            if start == libc::MAP_FAILED {
                return null_mut();
            }
            let start = start.cast::<u8>().map_addr(|address| address.next_multiple_of(PAGE));
            self.fresh = start..start.wrapping_add(SEGMENT);
        }
        let page = self.fresh.start;
        self.fresh.start = page.wrapping_add(PAGE);
        self.available -= PAGE;
        page.cast()
    }

    /// # Safety
    /// `page` is of this class, and in no list.
    unsafe fn link(&mut self, page: *mut HeapPage, class: usize) {
        let next = std::mem::replace(&mut self.open[class], page);
        // SAFETY: by the contract above, and the list holds live pages.
        unsafe {
            ((*page).previous, (*page).next) = (null_mut(), next);
            if !next.is_null() {
                (*next).previous = page;
            }
        }
    }

    /// # Safety
    /// `page` is in the list of this class.
    unsafe fn unlink(&mut self, page: *mut HeapPage, class: usize) {
        // SAFETY: by the contract above, and the list holds live pages.
        unsafe {
            let HeapPage { previous, next, .. } = *page;
            match previous.is_null() {
                true => self.open[class] = next,
                false => (*previous).next = next,
            }
            if !next.is_null() {
                (*next).previous = previous;
            }
        }
    }
}
