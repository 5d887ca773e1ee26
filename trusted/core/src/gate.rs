//! Handshakes. One thread does them all without blocking, so a peer that stalls costs no thread.

use std::collections::VecDeque;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use donjon_channel::{Channel, Ring, UntrustedFd, descriptor};
use donjon_protocol::crypto::Secret;
use donjon_protocol::encoding::Deframer;
use donjon_protocol::fault::Fault;
use donjon_protocol::tls::{Acceptor, Tls};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};

use crate::Enclave;
use crate::access::Principal;
use crate::link::TlsLink;
use crate::session::Session;

/// Past this, an old connection makes way.
const MAX_WAITING: usize = 512;
const PATIENCE: Duration = Duration::from_secs(30);

pub struct Gate {
    acceptor: Mutex<Acceptor>,
    arrivals: Mutex<VecDeque<UntrustedFd>>,
    bell: (PipeReader, PipeWriter),
}

struct Waiting {
    socket: UntrustedFd,
    tls: Tls,
    deadline: Instant,
    established: bool,
    /// The memory that the peer has offered for a ring.
    offer: Option<UntrustedFd>,
}

impl Gate {
    pub fn new() -> Result<Self, Fault> {
        let acceptor = Acceptor::new(&Secret::random()).map_err(Fault::failed)?.into();
        let bell = io::pipe().map_err(Fault::host)?;
        rustix::io::ioctl_fionbio(&bell.1, true).map_err(Fault::host)?;
        Ok(Self { acceptor, arrivals: Mutex::default(), bell })
    }

    /// Shakes hands with this key from now on. Other members know the enclave by it.
    pub fn present(&self, key: &Secret) -> Result<(), Fault> {
        *self.acceptor.lock() = Acceptor::new(key).map_err(Fault::failed)?;
        Ok(())
    }

    pub fn admit(&self, socket: OwnedFd) {
        let mut arrivals = self.arrivals.lock();
        if arrivals.len() == MAX_WAITING {
            arrivals.pop_front();
        }
        arrivals.push_back(UntrustedFd::new(socket));
        self.ring();
    }

    /// Has the gate look again, for a connection came or a seat is free.
    pub fn ring(&self) {
        // A full pipe has rung already.
        let _ = (&self.bell.1).write(&[0]);
    }

    pub fn serve(&self, enclave: &'static Enclave) -> ! {
        let mut waiting = VecDeque::new();
        loop {
            let readable = self.wait(&waiting);
            let now = Instant::now();
            let mut readable = readable.into_iter();
            waiting.retain_mut(|peer| {
                (readable.next() != Some(true) || peer.advance(enclave)) && now < peer.deadline
            });
            waiting = waiting.into_iter().filter_map(|peer| peer.seat(enclave)).collect();

            for socket in std::mem::take(&mut *self.arrivals.lock()) {
                if waiting.len() == MAX_WAITING {
                    // Of the larger group, so that neither can crowd the other out.
                    let crowd =
                        waiting.iter().filter(|peer| peer.established).count() > MAX_WAITING / 2;
                    waiting.remove(
                        waiting.iter().position(|peer| peer.established == crowd).unwrap_or(0),
                    );
                }
                waiting.extend(self.acceptor.lock().accept().map(|tls| Waiting {
                    socket,
                    tls,
                    deadline: now + PATIENCE,
                    established: false,
                    offer: None,
                }));
            }
        }
    }

    /// Tells, for each peer, whether it has sent something or hung up.
    fn wait(&self, waiting: &VecDeque<Waiting>) -> Vec<bool> {
        let peers = waiting.iter().map(|peer| PollFd::new(&peer.socket, PollFlags::IN));
        let mut polled: Vec<_> = peers.chain([PollFd::new(&self.bell.0, PollFlags::IN)]).collect();
        let patience = waiting.front().and_then(|oldest| {
            Timespec::try_from(oldest.deadline.saturating_duration_since(Instant::now())).ok()
        });
        // After an interruption nothing is ready, and the caller comes round again.
        let _ = rustix::event::poll(&mut polled, patience.as_ref());
        let mut ready: Vec<_> = polled.iter().map(|fd| !fd.revents().is_empty()).collect();
        if ready.pop() == Some(true) {
            let _ = (&self.bell.0).read(&mut [0; 1024]);
        }
        ready
    }
}

impl Waiting {
    /// Gives false if the peer is to be dropped. A client says nothing before it has the evidence.
    fn advance(&mut self, enclave: &Enclave) -> bool {
        let mut received = [0; 8192];
        let (socket, flags) = (&self.socket, RecvFlags::DONTWAIT);
        let length = match enclave.identity.platform.capabilities().takes_descriptors {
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

    /// Starts the peer's session if it can, and else gives the peer back. No stranger queues.
    fn seat(self, enclave: &'static Enclave) -> Option<Self> {
        let Some((key, binding)) = self.established.then(|| self.tls.established()).flatten()
        else {
            return Some(self);
        };
        if let Some(member) = enclave.cluster.peer(&key) {
            enclave.note_own("peer", member.name.as_str());
            enclave.welcome(member, self.socket.into_inner().into(), self.tls);
            return None;
        }
        let caller = enclave.access.identify(key);
        if !enclave.seats.has_room_for(&caller) {
            return (!matches!(caller, Principal::Stranger(_))).then_some(self);
        }
        let offer = self.offer.filter(|_| !matches!(caller, Principal::Stranger(_)));
        let ring =
            offer.and_then(|it| Ring::accept(it.as_fd()).inspect(|_| drop(it.into_inner())).ok());
        let channel = Channel::new(self.socket.into_inner().into(), ring);
        let session = Session::new(enclave, caller, TlsLink::new(channel, self.tls));
        // Without a thread the session is dropped, which closes it.
        let _ = crate::spawn_with_stack("donjon-session", enclave.image.stack_size(), move || {
            session.serve(&binding)
        });
        None
    }
}
