//! Descriptors that came from a stranger, or that lead to one.
//!
//! Closing one can block for as long as the stranger likes: it may be a socket that lingers, or
//! have such sockets waiting in its queue. So it is closed on a thread of its own.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

pub struct UntrustedFd(Option<OwnedFd>);

impl UntrustedFd {
    pub fn new(descriptor: OwnedFd) -> Self {
        Self(Some(descriptor))
    }

    /// For a descriptor that has proved harmless, or that goes to a thread which may block.
    pub fn into_inner(mut self) -> OwnedFd {
        self.0.take().expect("it is there until the drop")
    }
}

impl AsFd for UntrustedFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_ref().expect("it is there until the drop").as_fd()
    }
}

impl Drop for UntrustedFd {
    fn drop(&mut self) {
        if let Some(descriptor) = self.0.take() {
            let _ = std::thread::Builder::new().stack_size(64 << 10).spawn(|| drop(descriptor));
        }
    }
}
