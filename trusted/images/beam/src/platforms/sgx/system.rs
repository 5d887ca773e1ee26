//! What the emulator expects of a system and Gramine lacks.

use std::cell::Cell;
use std::ffi::{c_char, c_int, c_void};
use std::mem;
use std::sync::OnceLock;

use donjon_c_library::{fail, stand_in};
use donjon_sgx_beam_launch::inetrc::HOST_NAME;
use libc::{msghdr, pid_t, rusage, size_t, ssize_t};

use super::refusals;

const NO_PROGRAMS: &str =
    "starting a program refused: on sgx there is no os:cmd, and no port program";

stand_in! {
    fn gethostname(name: *mut c_char, size: size_t) -> c_int => {
        if size <= HOST_NAME.len() {
            return fail(libc::ENAMETOOLONG);
        }
        // SAFETY: the caller lends `size` bytes at `name`, enough for the host name and a zero.
        unsafe {
            name.copy_from(HOST_NAME.as_ptr().cast(), HOST_NAME.len());
            name.add(HOST_NAME.len()).write(0);
        }
        0
    }
}

// At boot the emulator makes a socket pair and forks a helper, which starts programs for it. The
// emulator ignores a failed fork, but dies if its first message to the helper cannot be sent. So
// `sendmsg` discards those messages, and `open_port` and `os:cmd` fail with `epipe` instead.

thread_local!(static LAST_PAIR: Cell<[c_int; 2]> = const { Cell::new([-1; 2]) });
static HELPER_SOCKET: OnceLock<c_int> = OnceLock::new();

stand_in! {
    fn socketpair(domain: c_int, kind: c_int, protocol: c_int, pair: *mut [c_int; 2]) -> c_int
    => |real| {
        // SAFETY: the caller of `socketpair` lends room for two descriptors at `pair`.
        let result = unsafe { real(domain, kind, protocol, pair) };
        if result == 0 {
            // SAFETY: the call succeeded, so it has written both descriptors.
            LAST_PAIR.set(unsafe { *pair });
        }
        result
    }
}

stand_in! {
    fn fork() -> pid_t => {
        if HELPER_SOCKET.get().is_some() {
            refusals::log(NO_PROGRAMS);
        }
        HELPER_SOCKET.get_or_init(|| {
            let [ours, helpers] = LAST_PAIR.get();
            // The emulator closes the helper's end, so a copy must keep that end open.
            // SAFETY: `dup` takes no pointer, and closes nothing.
            unsafe { libc::dup(helpers) };
            ours
        });
        fail(libc::EPERM)
    }
}

stand_in! {
    fn sendmsg(socket: c_int, message: *const msghdr, flags: c_int) -> ssize_t => |real| {
        if HELPER_SOCKET.get() != Some(&socket) {
            // SAFETY: the caller of `sendmsg` lends the message and all that it points to.
            return unsafe { real(socket, message, flags) };
        }
        refusals::log(NO_PROGRAMS);
        // SAFETY: only the emulator writes to this socket, and its message always lists its pieces.
        let pieces =
            unsafe { std::slice::from_raw_parts((*message).msg_iov, (*message).msg_iovlen) };
        pieces.iter().map(|piece| piece.iov_len as ssize_t).sum()
    }
}

stand_in! {
    fn read(file: c_int, buffer: *mut c_void, size: size_t) -> ssize_t => |real| {
        // SAFETY: the caller of `read` lends `size` writable bytes at `buffer`.
        let result = unsafe { real(file, buffer, size) };
        if let (0, 1.., Ok(length)) = (file, size, result.try_into())
            && let Some(core) = donjon_core::started()
        {
            core.count_input(length);
        }
        result
    }
}

stand_in! {
    /// Gramine lacks this call, and the emulator aborts if it fails. The time since the first call
    /// is reported as processor time.
    fn getrusage(_who: c_int, usage: *mut rusage) -> c_int => {
        static START: OnceLock<std::time::Instant> = OnceLock::new();
        let elapsed = START.get_or_init(std::time::Instant::now).elapsed();
        // SAFETY: an `rusage` holds only integers, for which zero is valid.
        let mut reported: rusage = unsafe { mem::zeroed() };
        reported.ru_utime.tv_sec = elapsed.as_secs() as i64;
        reported.ru_utime.tv_usec = elapsed.subsec_micros().into();
        // SAFETY: the caller of `getrusage` lends room for one `rusage`.
        unsafe { usage.write(reported) };
        0
    }
}
