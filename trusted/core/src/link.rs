//! One established TLS connection. One thread reads it; any thread may send.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;

use donjon_channel::Channel;
use donjon_protocol::encoding::Deframer;
use donjon_protocol::session::{Answer, Envelope};
use donjon_protocol::tls::Tls;
use parking_lot::{Condvar, Mutex};

use crate::allowance::Reservation;

pub struct TlsLink {
    channel: Channel,
    outbound: Mutex<Outbound>,
    flushed: Condvar,
}

struct Outbound {
    tls: Tls,
    backlog: Vec<u8>,
    /// Whether a thread is waiting for a slow peer to take the backlog.
    flushing: bool,
    closed: bool,
    /// The reservations of the calls whose answers are still on their way out.
    reservations: Vec<Reservation>,
}

impl TlsLink {
    pub fn new(channel: Channel, tls: Tls) -> Arc<Self> {
        let outbound = Outbound {
            tls,
            backlog: Vec::new(),
            flushing: false,
            closed: false,
            reservations: Vec::new(),
        };
        Arc::new(Self { channel, outbound: outbound.into(), flushed: Condvar::new() })
    }

    /// Waits for bytes and decrypts them into `inbox`. Returns false when the session is over.
    pub fn receive(&self, scratch: &mut [u8], inbox: &mut Deframer) -> bool {
        let Ok(length @ 1..) = self.channel.receive(scratch, None) else { return false };
        self.outbound.lock().tls.absorb(&scratch[..length], inbox).is_ok()
    }

    /// Never waits for the peer.
    pub fn send(self: &Arc<Self>, id: u64, body: Answer) {
        let outbound = &mut *self.outbound.lock();
        if outbound.closed {
            return;
        }
        outbound.tls.seal(&Envelope { id, body }, &mut outbound.backlog);
        if outbound.flushing {
            return;
        }
        let sent = self.channel.try_send(&outbound.backlog);
        outbound.backlog.drain(..sent);
        if !outbound.backlog.is_empty() {
            let link = self.clone();
            outbound.flushing = crate::spawn("donjon-flush", move || link.flush()).is_ok();
            if !outbound.flushing {
                self.close();
            }
        }
    }

    /// Keeps a call counting against its caller until the answer has been taken.
    pub fn release_when_flushed(&self, reservation: Reservation) {
        let mut outbound = self.outbound.lock();
        if outbound.flushing {
            outbound.reservations.push(reservation);
        }
    }

    fn flush(&self) {
        let mut outbound = self.outbound.lock();
        while !outbound.backlog.is_empty() {
            let backlog = std::mem::take(&mut outbound.backlog);
            let _reservations = std::mem::take(&mut outbound.reservations);
            let write = || self.channel.send(&backlog);
            if parking_lot::MutexGuard::unlocked(&mut outbound, write).is_err() {
                outbound.closed = true;
                outbound.backlog = Vec::new();
            }
        }
        outbound.flushing = false;
        outbound.reservations.clear();
        self.flushed.notify_all();
    }

    /// Sends a piece of a stream at the peer's pace. Returns false once the peer is gone.
    pub fn stream(self: &Arc<Self>, id: u64, body: Answer) -> bool {
        self.send(id, body);
        let mut outbound = self.outbound.lock();
        self.flushed.wait_while(&mut outbound, |outbound| outbound.flushing);
        !outbound.closed
    }

    pub fn wait_until_flushed(&self, deadline: Instant) {
        let mut outbound = self.outbound.lock();
        self.flushed.wait_while_until(&mut outbound, |outbound| outbound.flushing, deadline);
    }

    /// Whether the peer has left so much unread that no more should be made for it.
    pub fn is_congested(&self) -> bool {
        self.outbound.lock().backlog.len() > 4 << 20
    }

    pub fn is_switchless(&self) -> bool {
        self.channel.is_switchless()
    }

    /// Sends a descriptor over the socket, if the session runs over a ring. Without a ring nothing
    /// is sent, since the byte that carries the descriptor would corrupt the session.
    pub(crate) fn pass(&self, descriptor: BorrowedFd) {
        let send =
            || donjon_channel::descriptor::send(self.channel.socket(), &[1], Some(descriptor));
        if self.is_switchless() && rustix::io::retry_on_intr(send).is_err() {
            self.close();
        }
    }

    pub fn close(&self) {
        self.channel.close();
    }
}

impl AsFd for TlsLink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.socket().as_fd()
    }
}
