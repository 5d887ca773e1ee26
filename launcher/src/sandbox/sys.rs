//! The system calls of the keeper and of init that no library here wraps safely.

use std::io;
use std::os::fd::{FromRawFd, OwnedFd};

use rustix::process::Pid;

use crate::jail::sys::check;

pub fn unshare_user_namespace() -> io::Result<()> {
    // SAFETY: this flag parts the process from neither its memory nor its descriptors.
    check(unsafe { libc::unshare(libc::CLONE_NEWUSER) }).map(drop)
}

/// Gives this thread a root and a working folder of its own, which entering a mount namespace needs.
pub fn unshare_root() -> io::Result<()> {
    // SAFETY: this flag parts the thread from neither its memory nor its descriptors.
    check(unsafe { libc::unshare(libc::CLONE_FS) }).map(drop)
}

/// Forks the first process of a new PID namespace. The parent gets its id and its pidfd.
///
/// `unshare` and `fork` would not do: the parent could then start no thread.
pub fn fork_init() -> io::Result<Option<(Pid, OwnedFd)>> {
    if std::fs::read_dir("/proc/self/task")?.count() != 1 {
        return Err(io::Error::other("the process has threads"));
    }
    let flags = libc::CLONE_NEWPID | libc::CLONE_PIDFD | libc::SIGCHLD;
    let mut pidfd: libc::c_int = -1;
    // SAFETY: with no stack given this is a fork, and there is no other thread to hold a lock.
    let pid =
        check(unsafe { libc::syscall(libc::SYS_clone, flags, 0usize, &raw mut pidfd, 0, 0) })?;
    // SAFETY: in the parent, the kernel has just made this descriptor.
    Ok(Pid::from_raw(pid as i32).map(|pid| (pid, unsafe { OwnedFd::from_raw_fd(pidfd) })))
}

pub fn unshare_other_namespaces() -> io::Result<()> {
    let namespaces = libc::CLONE_NEWNS | libc::CLONE_NEWNET | libc::CLONE_NEWIPC;
    // SAFETY: none of these flags parts the process from its memory or descriptors.
    check(unsafe { libc::unshare(namespaces | libc::CLONE_NEWUTS | libc::CLONE_NEWCGROUP) })
        .map(drop)
}

/// Ignores the usual signals to end. This process ends only when the launcher hangs up, and so
/// always cleans up.
pub fn ignore_requests_to_end() {
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGTERM] {
        // SAFETY: this disposition refers to no code.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
}

/// A signal that is ignored stays so across `execve`, and a launcher may have been given any.
pub fn restore_default_signals() {
    for signal in 1..libc::SIGSYS {
        // SAFETY: this disposition refers to no code.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
}
