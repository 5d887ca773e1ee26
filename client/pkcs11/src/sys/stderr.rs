//! Messages on the standard error of the program that has loaded the module.

use std::fmt::Display;
use std::io::Write;
use std::mem::{ManuallyDrop, zeroed};
use std::os::fd::FromRawFd;
use std::ptr::null_mut;

use donjon_protocol::text::Escaped;

/// Prints what an error code cannot say. It takes no lock, and raises no SIGPIPE if the reader has
/// gone.
pub fn explain(why: impl Display) {
    let line = format!("donjon: {}\n", Escaped(&why.to_string()));
    // SAFETY: the sets are plain data, only this thread's mask changes, and it is restored.
    // The descriptor is only borrowed.
    unsafe {
        let (mut pipe, mut before) = (zeroed(), zeroed());
        libc::sigemptyset(&mut pipe);
        libc::sigaddset(&mut pipe, libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, &pipe, &mut before);
        let mut stderr = ManuallyDrop::new(std::fs::File::from_raw_fd(libc::STDERR_FILENO));
        if stderr.write_all(line.as_bytes()).is_err_and(|it| it.raw_os_error() == Some(libc::EPIPE))
        {
            libc::sigtimedwait(&pipe, null_mut(), &zeroed());
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, null_mut());
    }
}
