//! Notices code that can change files past the stand-ins. From then on each sync is a survey.

use std::ffi::{CStr, c_int, c_long, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use libc::dl_phdr_info;

use crate::observer::{is_observed, is_watched};
use crate::{bytes, sealing};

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

/// It may say so of code that does nothing of the kind, which costs time and no more.
pub fn may_change_files_unseen() -> bool {
    if !IS_EXPECTED.load(Relaxed) {
        let mut loads = 0u64;
        // SAFETY: the function takes the pointer for what it is.
        unsafe { libc::dl_iterate_phdr(Some(search), (&raw mut loads).cast()) };
        SEARCHED.fetch_max(loads, Relaxed);
    }
    IS_EXPECTED.load(Relaxed)
}

unsafe extern "C" fn search(object: *mut dl_phdr_info, _: usize, loads: *mut c_void) -> c_int {
    // SAFETY: the loader describes an object, and keeps it mapped until this returns.
    unsafe {
        let object = &*object;
        loads.cast::<u64>().write(object.dlpi_adds);
        if object.dlpi_adds == SEARCHED.load(Relaxed) {
            return 1;
        }
        if !is_workloads(CStr::from_ptr(object.dlpi_name).to_bytes()) {
            return 0;
        }
        for segment in std::slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into()) {
            if segment.p_type == libc::PT_LOAD && segment.p_flags & !libc::PF_X == libc::PF_R {
                let start = object.dlpi_addr.wrapping_add(segment.p_vaddr) as *const c_void;
                let contents = bytes(start, segment.p_filesz as usize);
                if segment.p_flags & libc::PF_X != 0 && has_system_call(contents)
                    || UNFOLLOWED.iter().any(|name| after(contents, name).is_some())
                {
                    expect_unseen_changes();
                }
            }
        }
    }
    0
}

/// The runtime's own objects go through the C library.
fn is_workloads(path: &[u8]) -> bool {
    match path {
        [b'/', rest @ ..] => {
            [&b"work/"[..], b"data/", b"tmp/"].iter().any(|it| rest.starts_with(it))
        }
        relative => relative.contains(&b'/'),
    }
}

/// The two bytes also turn up in addresses. Those mostly go on as no instruction would.
fn has_system_call(code: &[u8]) -> bool {
    let mut rests = std::iter::successors(Some(code), |it| after(it, SYSCALL_INSTRUCTION)).skip(1);
    rests.any(|rest| !matches!(rest, [0, ..] | [0xff, 0xff, ..]))
}

/// What follows the first `needle`.
fn after<'a>(text: &'a [u8], needle: &[u8]) -> Option<&'a [u8]> {
    let (start, sought) = (text.as_ptr().cast(), needle.as_ptr().cast());
    // SAFETY: both are slices of these lengths.
    let found = unsafe { libc::memmem(start, text.len(), sought, needle.len()) };
    (!found.is_null()).then(|| &text[found.addr() - start.addr() + needle.len()..])
}

// Variadic, as `open` is.
stand_in! {
    fn syscall(number: c_long, a: c_long, b: c_long, c: c_long, d: c_long, e: c_long, f: c_long)
    -> c_long => |real| {
        use libc::*;
        #[allow(non_upper_case_globals, reason = "they are the C library's names")]
        match number {
            SYS_fsync | SYS_fdatasync if is_observed() => sealing::sync_file(a as c_int).into(),
            SYS_msync if is_observed() => msync(a as *mut c_void, b as usize, c as c_int).into(),
            SYS_munmap if is_observed() => munmap(a as *mut c_void, b as usize).into(),
            SYS_syncfs if is_observed() => syncfs(a as c_int).into(),
            SYS_sync if is_observed() => {
                sync();
                0
            }
            SYS_mmap if is_watched(e as c_int) => {
                mmap(a as *mut c_void, b as usize, c as c_int, d as c_int, e as c_int, f) as c_long
            }
            SYS_fcntl if is_watched(a as c_int) => fcntl(a as c_int, b as c_int, c).into(),
            SYS_close if is_watched(a as c_int) => close(a as c_int).into(),
            SYS_open | SYS_openat | SYS_openat2 | SYS_creat | SYS_mknod | SYS_mknodat | SYS_write
            | SYS_writev | SYS_pwrite64 | SYS_pwritev | SYS_pwritev2 | SYS_sendfile | SYS_splice
            | SYS_copy_file_range | SYS_io_submit | SYS_truncate | SYS_ftruncate | SYS_fallocate
            | SYS_mkdir | SYS_mkdirat | SYS_rmdir | SYS_unlink | SYS_unlinkat | SYS_rename
            | SYS_renameat | SYS_renameat2 | SYS_chmod | SYS_fchmod | SYS_fchmodat | SYS_fchmodat2
            | SYS_dup | SYS_dup2 | SYS_dup3 | SYS_close_range if is_observed() => {
                expect_unseen_changes();
                real(number, a, b, c, d, e, f)
            }
            _ => real(number, a, b, c, d, e, f),
        }
    }
}

stand_in! {
    /// The C library's own thread would sync past the stand-ins.
    fn aio_fsync | aio_fsync64(kind: c_int, request: *mut libc::aiocb) -> c_int => |real| {
        if is_observed() {
            // It is queued behind the writes to this file.
            let mut barrier: libc::aiocb = std::mem::zeroed();
            barrier.aio_fildes = (*request).aio_fildes;
            barrier.aio_sigevent.sigev_notify = libc::SIGEV_NONE;
            if real(kind, &raw mut barrier) != 0 {
                return -1;
            }
            while libc::aio_error(&raw const barrier) == libc::EINPROGRESS {
                libc::aio_suspend([&raw const barrier].as_ptr(), 1, std::ptr::null());
            }
            if sealing::sync_file(barrier.aio_fildes) != 0 {
                return -1;
            }
        }
        real(kind, request)
    }
}
