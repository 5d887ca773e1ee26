//! Handshakes. One thread does them all without blocking, so a peer that stalls costs no thread.

use std::collections::VecDeque;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::net::TcpStream;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use donjon_channel::{Channel, Ring, UntrustedFd, descriptor};
use donjon_protocol::crypto::{PublicKey, Secret};
use donjon_protocol::encoding::Deframer;
use donjon_protocol::evidence::Binding;
use donjon_protocol::fault::Fault;
use donjon_protocol::tls::{Acceptor, Tls};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};

use crate::link::TlsLink;

/// With this many connections waiting, an old one is dropped for each new one.
const MAX_WAITING: usize = 512;
const WAIT_LIMIT: Duration = Duration::from_secs(30);

pub struct Handshakes {
    acceptor: Mutex<Acceptor>,
    arrivals: Mutex<VecDeque<UntrustedFd>>,
    /// A byte in this pipe wakes the thread.
    wakeup: (PipeReader, PipeWriter),
    takes_descriptors: bool,
}

/// A connection that has no session yet.
pub struct PendingConnection {
    socket: UntrustedFd,
    tls: Tls,
    deadline: Instant,
    established: bool,
    /// The memory that the peer has offered for a ring.
    offer: Option<UntrustedFd>,
}

impl Handshakes {
    /// `takes_descriptors` is whether the platform can take a descriptor for a ring.
    pub fn new(takes_descriptors: bool) -> Result<Self, Fault> {
        let acceptor = Acceptor::new(&Secret::random()).map_err(Fault::failed)?.into();
        let wakeup = io::pipe().map_err(Fault::host)?;
        rustix::io::ioctl_fionbio(&wakeup.1, true).map_err(Fault::host)?;
        Ok(Self { acceptor, arrivals: Mutex::default(), wakeup, takes_descriptors })
    }

    /// Uses this key in all later handshakes. Other members of a cluster know the enclave by it.
    pub fn present(&self, key: &Secret) -> Result<(), Fault> {
        *self.acceptor.lock() = Acceptor::new(key).map_err(Fault::failed)?;
        Ok(())
    }

    pub fn add(&self, socket: OwnedFd) {
        let mut arrivals = self.arrivals.lock();
        if arrivals.len() == MAX_WAITING {
            arrivals.pop_front();
        }
        arrivals.push_back(UntrustedFd::new(socket));
        self.wake();
    }

    /// Has the thread look again, because a connection has come or a session has ended.
    pub fn wake(&self) {
        // If the pipe is full, the thread is about to wake anyway.
        let _ = (&self.wakeup.1).write(&[0]);
    }

    /// `start` is offered each connection in each round, and returns those that must still wait.
    pub fn serve(&self, start: impl Fn(PendingConnection) -> Option<PendingConnection>) -> ! {
        let mut waiting = VecDeque::new();
        loop {
            let readable = self.wait(&waiting);
            let now = Instant::now();
            let mut readable = readable.into_iter();
            waiting.retain_mut(|peer| {
                (readable.next() != Some(true) || peer.advance(self.takes_descriptors))
                    && now < peer.deadline
            });
            waiting = waiting.into_iter().filter_map(&start).collect();

            for socket in std::mem::take(&mut *self.arrivals.lock()) {
                if waiting.len() == MAX_WAITING {
                    // Connections are either in their handshake or past it. The oldest of the
                    // larger group is dropped, so that neither group can crowd the other out.
                    let crowd =
                        waiting.iter().filter(|peer| peer.established).count() > MAX_WAITING / 2;
                    waiting.remove(
                        waiting.iter().position(|peer| peer.established == crowd).unwrap_or(0),
                    );
                }
                waiting.extend(self.acceptor.lock().accept().map(|tls| PendingConnection {
                    socket,
                    tls,
                    deadline: now + WAIT_LIMIT,
                    established: false,
                    offer: None,
                }));
            }
        }
    }

    /// Tells, for each peer, whether it has sent something or hung up.
    fn wait(&self, waiting: &VecDeque<PendingConnection>) -> Vec<bool> {
        let peers = waiting.iter().map(|peer| PollFd::new(&peer.socket, PollFlags::IN));
        let mut polled: Vec<_> =
            peers.chain([PollFd::new(&self.wakeup.0, PollFlags::IN)]).collect();
        let timeout = waiting.front().and_then(|oldest| {
            Timespec::try_from(oldest.deadline.saturating_duration_since(Instant::now())).ok()
        });
        // After an interruption nothing is ready, and the caller comes round again.
        let _ = rustix::event::poll(&mut polled, timeout.as_ref());
        let mut ready: Vec<_> = polled.iter().map(|fd| !fd.revents().is_empty()).collect();
        if ready.pop() == Some(true) {
            let _ = (&self.wakeup.0).read(&mut [0; 1024]);
        }
        ready
    }
}

impl PendingConnection {
    /// Returns false if the connection is to be dropped. That includes one that sends more after
    /// its handshake, since a client says nothing before it has the evidence.
    fn advance(&mut self, takes_descriptors: bool) -> bool {
        let mut received = [0; 8192];
        let (socket, flags) = (&self.socket, RecvFlags::DONTWAIT);
        let length = match takes_descriptors {
            true => descriptor::receive_each(socket, &mut received, flags, |it| {
                self.offer = Some(UntrustedFd::new(it))
            }),
            false => rustix::net::recv(socket, &mut received, flags).map(|(length, _)| length),
        };
        let length = match length {
            Err(Errno::AGAIN | Errno::INTR) => return true,
            Ok(length @ 1..) if !self.established => length,
            _ => return false,
        };
        let healthy = self.tls.absorb(&received[..length], &mut Deframer::new(0)).is_ok();
        self.established = self.tls.established().is_some();
        let mut reply = Vec::new();
        self.tls.drain(&mut reply);
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        (reply.is_empty() || rustix::net::send(&self.socket, &reply, flags) == Ok(reply.len()))
            && healthy
    }

    /// The key that the other end has proved, and the binding, once the handshake is done.
    pub fn established(&self) -> Option<(PublicKey, Binding)> {
        self.established.then(|| self.tls.established()).flatten()
    }

    pub fn into_socket(self) -> (TcpStream, Tls) {
        (self.socket.into_inner().into(), self.tls)
    }

    /// With `accepts_ring`, the link uses the shared memory that the other end has offered.
    pub fn into_link(self, accepts_ring: bool) -> Arc<TlsLink> {
        let offer = self.offer.filter(|_| accepts_ring);
        let ring =
            offer.and_then(|it| Ring::accept(it.as_fd()).inspect(|_| drop(it.into_inner())).ok());
        TlsLink::new(Channel::new(self.socket.into_inner().into(), ring), self.tls)
    }
}
