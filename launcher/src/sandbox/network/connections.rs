//! Copies bytes both ways between a host socket and a proxy socket.

use std::collections::HashMap;
use std::os::fd::OwnedFd;

use rustix::event::epoll::EventFlags;
use rustix::io::{Errno, Result};
use rustix::net::{self, RecvFlags, SendFlags, Shutdown, sockopt};

use super::reactor::{EventSource, Reactor, SourceId};
use super::sockets;

const MAX_CONNECTIONS: usize = 65536;
/// The size of one read. It is also the most that a connection holds back in each direction while
/// its receiver is slow.
const BUFFER: usize = 64 << 10;
/// Once all connections together hold back this much, each reads only [`TRICKLE`] bytes at a time.
const MOST_HELD: usize = 32 << 20;
const TRICKLE: usize = 512;
/// How often a connection is read in a row before the others have their turn.
const READS_IN_A_TURN: usize = 4;

/// Events are edge-triggered, so each end remembers what it is ready for.
struct ConnectionEnd {
    socket: OwnedFd,
    is_readable: bool,
    is_writable: bool,
    /// Its peer has finished or failed, so a short read is not the last.
    is_closing: bool,
    /// The end of its stream has been read and passed on.
    is_finished: bool,
    /// Whether anything has been read from it, even if only the end of the stream.
    was_read: bool,
    /// What was read from it, and the other end has not taken yet.
    unsent: Vec<u8>,
}

impl ConnectionEnd {
    fn new(socket: OwnedFd) -> Self {
        let (is_readable, is_closing, is_finished, was_read, unsent) = Default::default();
        Self { socket, is_readable, is_writable: true, is_closing, is_finished, was_read, unsent }
    }

    /// Gives what is left of `bytes`.
    fn send<'a>(&mut self, bytes: &'a [u8]) -> Result<&'a [u8]> {
        let sent = match net::send(&self.socket, bytes, SendFlags::NOSIGNAL) {
            Err(Errno::AGAIN) => 0,
            sent => sent?,
        };
        self.is_writable = sent == bytes.len();
        Ok(&bytes[sent..])
    }

    fn can_copy_to(&self, other: &Self) -> bool {
        other.is_writable && !self.is_finished && (self.is_readable || !self.unsent.is_empty())
    }

    fn copy_to(&mut self, other: &mut Self, buffer: &mut [u8]) -> Result<()> {
        for _ in 0..READS_IN_A_TURN {
            if !self.can_copy_to(other) {
                break;
            }
            if !self.unsent.is_empty() {
                self.unsent = other.send(&self.unsent)?.into();
                continue;
            }
            let received = net::recv(&self.socket, &mut *buffer, RecvFlags::empty());
            self.was_read |= received.is_ok();
            match received {
                Err(Errno::AGAIN) => self.is_readable = false,
                Err(error) => return Err(error),
                Ok((0, _)) => {
                    self.is_finished = true;
                    if !other.is_finished {
                        net::shutdown(&other.socket, Shutdown::Write)?;
                    }
                }
                Ok((length, _)) => {
                    self.is_readable = length == buffer.len() || self.is_closing;
                    self.unsent = other.send(&buffer[..length])?.into();
                }
            }
        }
        Ok(())
    }

    /// Passes on what a peer sent before it failed, as far as that is taken without waiting.
    fn copy_remainder_to(&mut self, other: &mut Self, buffer: &mut [u8]) {
        let mut bytes = &self.unsent[..];
        while other.send(bytes).is_ok_and(<[u8]>::is_empty) {
            match net::recv(&self.socket, &mut *buffer, RecvFlags::empty()) {
                Ok((length @ 1.., _)) => bytes = &buffer[..length],
                _ => break,
            }
        }
    }
}

struct RelayedConnection {
    host: ConnectionEnd,
    proxy: ConnectionEnd,
    /// For a visitor, the listener that it came through.
    listener: Option<SourceId>,
}

impl RelayedConnection {
    fn held(&self) -> usize {
        self.host.unsent.len() + self.proxy.unsent.len()
    }
}

pub struct Connections {
    pub most: usize,
    /// The bytes that all of them hold back.
    held: usize,
    open: HashMap<SourceId, RelayedConnection>,
    /// The connections that had more to copy when their turn ended.
    unfinished: Vec<SourceId>,
    /// Listeners whose visitors the workload has turned away.
    refusing: Vec<SourceId>,
    buffer: Box<[u8]>,
}

impl Connections {
    pub fn new() -> Self {
        let (open, unfinished, refusing) = Default::default();
        let most = MAX_CONNECTIONS.min(super::descriptors() / 8 * 3);
        Self { most, held: 0, open, unfinished, refusing, buffer: vec![0; BUFFER].into() }
    }

    pub fn is_full(&self) -> bool {
        self.open.len() >= self.most
    }

    /// `proxy` may still be connecting.
    pub fn add(
        &mut self,
        reactor: &mut Reactor,
        host: OwnedFd,
        proxy: OwnedFd,
        listener: Option<SourceId>,
    ) {
        let id = reactor.new_id();
        let flags = EventFlags::IN | EventFlags::OUT | EventFlags::RDHUP | EventFlags::PRI;
        let watch = |socket, source| reactor.watch(socket, source, id, flags | EventFlags::ET);
        let watched = sockopt::set_tcp_nodelay(&proxy, true)
            .and_then(|()| watch(&proxy, EventSource::ProxyEnd))
            .and_then(|()| watch(&host, EventSource::HostEnd));
        if watched.is_err() {
            return [host, proxy].into_iter().for_each(sockets::reset);
        }
        let (host, mut proxy) = (ConnectionEnd::new(host), ConnectionEnd::new(proxy));
        // To shut a socket down while it connects would abort it.
        proxy.is_writable = false;
        self.open.insert(id, RelayedConnection { host, proxy, listener });
    }

    pub fn on_event(&mut self, source: EventSource, id: SourceId, flags: EventFlags) {
        let Some(connection) = self.open.get_mut(&id) else { return };
        let is_host = source == EventSource::HostEnd;
        let RelayedConnection { host, proxy, listener } = connection;
        let (end, other) = if is_host { (host, &*proxy) } else { (proxy, &*host) };
        // If nothing is left to send to this end, the error is left for a later read to find. What
        // the peer sent before closing in good order then still arrives whole.
        if flags.contains(EventFlags::ERR) && !other.is_finished {
            if !is_host && sockopt::socket_error(&end.socket) == Ok(Err(Errno::CONNREFUSED)) {
                self.refusing.extend(*listener);
            }
            return self.abort(id);
        }
        // A read also stops short at urgent data.
        end.is_closing |= flags.intersects(EventFlags::RDHUP | EventFlags::HUP | EventFlags::PRI);
        end.is_readable |= flags.contains(EventFlags::IN);
        end.is_writable |= flags.contains(EventFlags::OUT);
        self.copy(id);
    }

    fn copy(&mut self, id: SourceId) {
        let Some(connection) = self.open.get_mut(&id) else { return };
        let buffer = &mut self.buffer[..if self.held < MOST_HELD { BUFFER } else { TRICKLE }];
        let (was_finished, by_others) =
            (connection.proxy.is_finished, self.held - connection.held());
        let RelayedConnection { host, proxy, .. } = connection;
        let copied = host.copy_to(proxy, buffer).and_then(|()| proxy.copy_to(host, buffer));
        self.held = by_others + connection.held();
        let RelayedConnection { host, proxy, .. } = connection;
        if copied.is_err() {
            self.abort(id);
        } else if host.is_finished && proxy.is_finished {
            self.open.remove(&id);
        } else {
            if proxy.is_finished && !was_finished {
                // The workload may have closed its socket altogether, and the peer may never close
                // its own. A keepalive finds that out.
                let _ = sockets::keep_alive(&proxy.socket);
            }
            if (host.can_copy_to(proxy) || proxy.can_copy_to(host))
                && !self.unfinished.contains(&id)
            {
                self.unfinished.push(id);
            }
        }
    }

    fn abort(&mut self, id: SourceId) {
        let Some(connection) = self.open.remove(&id) else { return };
        self.held -= connection.held();
        let RelayedConnection { mut host, mut proxy, .. } = connection;
        host.copy_remainder_to(&mut proxy, &mut self.buffer);
        proxy.copy_remainder_to(&mut host, &mut self.buffer);
        [host.socket, proxy.socket].into_iter().for_each(sockets::reset);
    }

    /// Gives another turn to those that need one, and says whether any still does.
    pub fn resume(&mut self) -> bool {
        std::mem::take(&mut self.unfinished).into_iter().for_each(|id| self.copy(id));
        !self.unfinished.is_empty()
    }

    pub fn next_refusing_listener(&mut self) -> Option<SourceId> {
        self.refusing.pop()
    }

    /// Whether there may be a visitor that the workload has not accepted yet. Only an answer from
    /// the workload shows that it has.
    pub fn has_unanswered_visitor(&self) -> bool {
        self.open.values().any(|it| it.listener.is_some() && !it.proxy.was_read)
    }

    /// Whether the workload has closed each connection, and all its bytes are with the host.
    pub fn is_flushed(&self) -> bool {
        self.open.values().all(|connection| connection.proxy.is_finished)
    }
}
