//! What the emulator expects of a system and Gramine lacks.

use std::cell::Cell;
use std::ffi::{c_char, c_int, c_void};
use std::mem;
use std::sync::OnceLock;

use donjon_beam_launch::inetrc::HOST_NAME;
use libc::{msghdr, pid_t, rusage, size_t, ssize_t};

use super::{bytes, fail, refusals, stand_in};

const NO_PROGRAMS: &str =
    "starting a program refused: on sgx there is no os:cmd, and no port program";

stand_in! {
    fn gethostname(name: *mut c_char, size: size_t) -> c_int => |_real| {
        if size <= HOST_NAME.len() {
            return fail(libc::ENAMETOOLONG);
        }
        name.copy_from(HOST_NAME.as_ptr().cast(), HOST_NAME.len());
        name.add(HOST_NAME.len()).write(0);
        0
    }
}

// At boot the emulator makes a socket pair and forks a helper, which starts programs for it. It
// takes no notice if the fork fails, but dies when the helper does not take its first message.
// With the messages swallowed, `open_port` and `os:cmd` fail with `epipe` instead.

thread_local!(static LAST_PAIR: Cell<[c_int; 2]> = const { Cell::new([-1; 2]) });
static HELPER_SOCKET: OnceLock<c_int> = OnceLock::new();

stand_in! {
    fn socketpair(domain: c_int, kind: c_int, protocol: c_int, pair: *mut [c_int; 2]) -> c_int
    => |real| {
        let result = real(domain, kind, protocol, pair);
        if result == 0 {
            LAST_PAIR.set(*pair);
        }
        result
    }
}

stand_in! {
    fn fork() -> pid_t => |_real| {
        if HELPER_SOCKET.get().is_some() {
            refusals::log(NO_PROGRAMS);
        }
        HELPER_SOCKET.get_or_init(|| {
            let [ours, helpers] = LAST_PAIR.get();
            // The emulator closes the helper's end, and must not see it closed.
            libc::dup(helpers);
            ours
        });
        fail(libc::EPERM)
    }
}

stand_in! {
    fn sendmsg(socket: c_int, message: *const msghdr, flags: c_int) -> ssize_t => |real| {
        if HELPER_SOCKET.get() != Some(&socket) {
            return real(socket, message, flags);
        }
        refusals::log(NO_PROGRAMS);
        let pieces = std::slice::from_raw_parts((*message).msg_iov, (*message).msg_iovlen);
        pieces.iter().map(|piece| bytes(piece.iov_base, piece.iov_len).len() as ssize_t).sum()
    }
}

stand_in! {
    fn read(file: c_int, buffer: *mut c_void, size: size_t) -> ssize_t => |real| {
        let result = real(file, buffer, size);
        if let (0, 1.., Ok(length)) = (file, size, result.try_into())
            && let Some(enclave) = donjon_core::started()
        {
            enclave.count_input(length);
        }
        result
    }
}

stand_in! {
    /// Gramine lacks this, and the emulator aborts if it fails.
    fn getrusage(_who: c_int, usage: *mut rusage) -> c_int => |_real| {
        static START: OnceLock<std::time::Instant> = OnceLock::new();
        let elapsed = START.get_or_init(std::time::Instant::now).elapsed();
        usage.write(mem::zeroed());
        (*usage).ru_utime.tv_sec = elapsed.as_secs() as i64;
        (*usage).ru_utime.tv_usec = elapsed.subsec_micros().into();
        0
    }
}
