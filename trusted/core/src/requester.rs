//! Whose requests a thread serves, so that work can be given up once nobody waits for it.

use std::cell::OnceCell;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, Timespec};

thread_local! {
    static CURRENT: OnceCell<Requester> = const { OnceCell::new() };
}

/// The socket that the requests come from.
#[derive(Clone)]
pub struct Requester(Arc<dyn AsFd + Send + Sync>);

impl Requester {
    /// Notes that the calling thread serves the requests from `socket`.
    pub fn serve(socket: Arc<dyn AsFd + Send + Sync>) {
        CURRENT.with(|current| _ = current.set(Self(socket)));
    }

    pub fn current() -> Option<Self> {
        CURRENT.with(|current| current.get().cloned())
    }

    pub fn has_gone(&self) -> bool {
        rustix::event::poll(&mut [self.departure()], Some(&Timespec::default())) == Ok(1)
    }

    /// Waits until there is something to read from `answer`, or the requester has gone. Returns
    /// true if the requester went first.
    pub fn goes_before(&self, answer: BorrowedFd) -> bool {
        let mut watched = [PollFd::from_borrowed_fd(answer, PollFlags::IN), self.departure()];
        let polled = rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, None));
        polled.is_ok() && watched[0].revents().is_empty()
    }

    fn departure(&self) -> PollFd<'_> {
        PollFd::from_borrowed_fd(self.0.as_fd(), PollFlags::RDHUP)
    }
}
