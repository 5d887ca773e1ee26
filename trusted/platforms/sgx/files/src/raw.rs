//! Notices code that can change files without going through the stand-ins. Once there is such
//! code, each sync compares all files.

use std::ffi::{CStr, c_int, c_long, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use donjon_c_library::{bytes, stand_in};
use libc::dl_phdr_info;

use crate::observer::{is_observed, is_watched};
use crate::sealing;

/// Functions of the C library that write by themselves, and have no stand-in.
const UNFOLLOWED: [&[u8]; 8] = [
    b"aio_write",
    b"lio_listio",
    b"dprintf\0",
    b"dprintf_chk\0",
    b"pwritev2",
    b"pwritev64v2",
    b"backtrace_symbols_fd",
    b"close_range",
];
const SYSCALL_INSTRUCTION: &[u8] = b"\x0f\x05";

static IS_EXPECTED: AtomicBool = AtomicBool::new(false);
/// How many objects had been loaded at the last search.
static SEARCHED: AtomicU64 = AtomicU64::new(0);

pub fn expect_unseen_changes() {
    if !IS_EXPECTED.swap(true, Relaxed) {
        sealing::wake();
    }
}

/// This can be true of code that changes no file. Such a mistake only costs time.
pub fn may_change_files_unseen() -> bool {
    if !IS_EXPECTED.load(Relaxed) {
        let mut loads = 0u64;
        // SAFETY: `search` expects a pointer to a `u64`, and `loads` outlives the call.
        unsafe { libc::dl_iterate_phdr(Some(search), (&raw mut loads).cast()) };
        SEARCHED.fetch_max(loads, Relaxed);
    }
    IS_EXPECTED.load(Relaxed)
}

/// Searches one loaded object. Returning 1 ends the iteration.
unsafe extern "C" fn search(object: *mut dl_phdr_info, _: usize, loads: *mut c_void) -> c_int {
    // SAFETY: the loader passes a description that is valid until this returns, and the pointer to
    // the `u64` that `may_change_files_unseen` gave it.
    let (object, loads) = unsafe { (&*object, &mut *loads.cast::<u64>()) };
    *loads = object.dlpi_adds;
    if object.dlpi_adds == SEARCHED.load(Relaxed) {
        return 1;
    }
    // SAFETY: the loader gives each object a C string as its name, even if an empty one.
    if !is_workloads(unsafe { CStr::from_ptr(object.dlpi_name) }.to_bytes()) {
        return 0;
    }
    // SAFETY: the object has `dlpi_phnum` program headers at `dlpi_phdr`.
    let segments =
        unsafe { std::slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into()) };
    for segment in segments {
        if segment.p_type == libc::PT_LOAD && segment.p_flags & !libc::PF_X == libc::PF_R {
            let start = object.dlpi_addr.wrapping_add(segment.p_vaddr) as *const c_void;
            // SAFETY: the segment is loaded and read-only, and stays mapped until this returns.
            let contents = unsafe { bytes(start, segment.p_filesz as usize) };
            if segment.p_flags & libc::PF_X != 0 && has_system_call(contents)
                || UNFOLLOWED.iter().any(|name| after(contents, name).is_some())
            {
                expect_unseen_changes();
            }
        }
    }
    0
}

/// Only the workload's objects are searched. Those of the runtime go through the C library.
fn is_workloads(path: &[u8]) -> bool {
    match path {
        [b'/', rest @ ..] => {
            [&b"work/"[..], b"data/", b"tmp/"].iter().any(|it| rest.starts_with(it))
        }
        relative => relative.contains(&b'/'),
    }
}

/// The instruction's two bytes also occur in addresses. There they are mostly followed by bytes
/// that start no plausible instruction, so such matches are ignored.
fn has_system_call(code: &[u8]) -> bool {
    let mut rests = std::iter::successors(Some(code), |it| after(it, SYSCALL_INSTRUCTION)).skip(1);
    rests.any(|rest| !matches!(rest, [0, ..] | [0xff, 0xff, ..]))
}

/// What follows the first `needle`.
fn after<'a>(text: &'a [u8], needle: &[u8]) -> Option<&'a [u8]> {
    let (start, sought) = (text.as_ptr().cast(), needle.as_ptr().cast());
    // SAFETY: each pointer and length comes from a live slice.
    let found = unsafe { libc::memmem(start, text.len(), sought, needle.len()) };
    (!found.is_null()).then(|| &text[found.addr() - start.addr() + needle.len()..])
}

// Variadic, as `open` is.
stand_in! {
    fn syscall(number: c_long, a: c_long, b: c_long, c: c_long, d: c_long, e: c_long, f: c_long)
    -> c_long => |real| {
        use libc::*;
        // SAFETY: the caller passes what its system call needs. Arguments beyond those hold
        // whatever was in the registers and on the stack, and the kernel ignores them.
        let pass_on = || unsafe { real(number, a, b, c, d, e, f) };
        let (file, start, size) = (a as c_int, a as *mut c_void, b as usize);
        #[allow(non_upper_case_globals, reason = "they are the C library's names")]
        match number {
            SYS_fsync | SYS_fdatasync if is_observed() => sealing::sync_file(file).into(),
            // SAFETY: the function takes the same range and flags as the system call.
            SYS_msync if is_observed() => unsafe { msync(start, size, c as c_int) }.into(),
            // SAFETY: by making this system call, the caller gives up the range.
            SYS_munmap if is_observed() => unsafe { munmap(start, size) }.into(),
            // SAFETY: `syncfs` takes no pointer.
            SYS_syncfs if is_observed() => unsafe { syncfs(file) }.into(),
            SYS_sync if is_observed() => {
                // SAFETY: `sync` has no preconditions.
                unsafe { sync() };
                0
            }
            SYS_mmap if is_watched(e as c_int) => {
                // SAFETY: the function takes the system call's six arguments in the same order,
                // so it replaces only memory that the caller asked to have replaced.
                unsafe { mmap(start, size, c as c_int, d as c_int, e as c_int, f) as c_long }
            }
            // SAFETY: the caller passes as `c` the argument that the command `b` needs.
            SYS_fcntl if is_watched(file) => unsafe { fcntl(file, b as c_int, c) }.into(),
            // SAFETY: by making this system call, the caller gives up the descriptor.
            SYS_close if is_watched(file) => unsafe { close(file) }.into(),
            SYS_open | SYS_openat | SYS_openat2 | SYS_creat | SYS_mknod | SYS_mknodat | SYS_write
            | SYS_writev | SYS_pwrite64 | SYS_pwritev | SYS_pwritev2 | SYS_sendfile | SYS_splice
            | SYS_copy_file_range | SYS_io_submit | SYS_truncate | SYS_ftruncate | SYS_fallocate
            | SYS_mkdir | SYS_mkdirat | SYS_rmdir | SYS_unlink | SYS_unlinkat | SYS_rename
            | SYS_renameat | SYS_renameat2 | SYS_chmod | SYS_fchmod | SYS_fchmodat | SYS_fchmodat2
            | SYS_dup | SYS_dup2 | SYS_dup3 | SYS_close_range if is_observed() => {
                expect_unseen_changes();
                pass_on()
            }
            _ => pass_on(),
        }
    }
}

stand_in! {
    /// The C library syncs on a thread of its own, which bypasses the stand-ins.
    fn aio_fsync | aio_fsync64(kind: c_int, request: *mut libc::aiocb) -> c_int => |real| {
        if is_observed() {
            // A request of our own is queued behind the writes to this file, to wait for them.
            // SAFETY: an `aiocb` holds integers and raw pointers, for which zero is valid.
            let mut barrier: libc::aiocb = unsafe { std::mem::zeroed() };
            // SAFETY: the caller of `aio_fsync` passes a valid request.
            barrier.aio_fildes = unsafe { (*request).aio_fildes };
            barrier.aio_sigevent.sigev_notify = libc::SIGEV_NONE;
            // SAFETY: once queued, `barrier` stays in place until the loop below has seen it end.
            if unsafe { real(kind, &raw mut barrier) } != 0 {
                return -1;
            }
            // SAFETY: `barrier` has been queued, and its result has not been taken.
            while unsafe { libc::aio_error(&raw const barrier) } == libc::EINPROGRESS {
                // SAFETY: the list holds one queued request, and a null timeout means none.
                unsafe { libc::aio_suspend([&raw const barrier].as_ptr(), 1, std::ptr::null()) };
            }
            if sealing::sync_file(barrier.aio_fildes) != 0 {
                return -1;
            }
        }
        // SAFETY: the caller keeps `request` in place until it has ended, as `aio_fsync` demands.
        unsafe { real(kind, request) }
    }
}
