//! Tells the workload's process whether `/data` has unsealed changes: a byte waits in a socket
//! while it has. So a direct call that has written nothing need not ask the core.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use parking_lot::Mutex;
use rustix::net::{RecvFlags, SendFlags};

/// The workload holds the reading end too, so no call on the sockets may block.
pub struct ChangeFlag {
    reader: UnixStream,
    writer: UnixStream,
    is_raised: Mutex<bool>,
}

impl ChangeFlag {
    pub fn new() -> io::Result<Self> {
        UnixStream::pair().map(|(reader, writer)| Self { reader, writer, is_raised: false.into() })
    }

    pub fn reader(&self) -> BorrowedFd<'_> {
        self.reader.as_fd()
    }

    pub fn raise(&self) {
        let mut is_raised = self.is_raised.lock();
        if !std::mem::replace(&mut *is_raised, true) {
            let _ =
                rustix::net::send(&self.writer, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
    }

    /// A change that comes after `is_sealed` has answered raises the flag again.
    pub fn lower_if(&self, is_sealed: impl FnOnce() -> bool) {
        let mut is_raised = self.is_raised.lock();
        if *is_raised && is_sealed() {
            let _ = rustix::net::recv(&self.reader, &mut [0], RecvFlags::DONTWAIT);
            *is_raised = false;
        }
    }
}
