//! What the relay needs done in the host's network namespace, which its own thread has left.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};

use donjon_protocol::network::Transport;
use rustix::io::{Errno, Result};
use rustix::net::{self, sockopt};

use super::{sockets, sys};
use crate::GuestNetwork;

const MAX_JOBS: usize = 64;

type Job = Box<dyn FnOnce() + Send>;

/// A thread that stays in the host's namespace.
pub struct HostThread {
    jobs: mpsc::Sender<Job>,
    /// Each job on a thread of its own holds a copy.
    running: Arc<()>,
    guest: Option<GuestNetwork>,
}

impl HostThread {
    pub fn start(guest: Option<GuestNetwork>) -> crate::Result<Self> {
        let (jobs, queue) = mpsc::channel::<Job>();
        crate::spawn("host", move || queue.into_iter().for_each(|job| job()))?;
        Ok(Self { jobs, running: Arc::default(), guest })
    }

    /// `job` must not block.
    fn call<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (sender, result) = mpsc::sync_channel(1);
        let _ = self.jobs.send(Box::new(move || drop(sender.send(job()))));
        result.recv().map_err(|_| Errno::NETDOWN)?
    }

    /// Runs a job that may block on a thread of its own.
    pub fn spawn(&self, name: &'static str, job: impl FnOnce() + Send + 'static) -> Result<()> {
        if Arc::strong_count(&self.running) > MAX_JOBS {
            return Err(Errno::AGAIN);
        }
        let running = self.running.clone();
        self.call(move || {
            crate::spawn(name, move || drop((job(), running))).map_err(|_| Errno::AGAIN)
        })
    }

    /// A socket that is connecting to `to`. The caller has checked that against the rules.
    pub fn dial(
        &self,
        transport: Transport,
        from: Option<IpAddr>,
        to: SocketAddr,
    ) -> Result<OwnedFd> {
        let to = self.guest.map_or(to, |guest| guest.route(to));
        let socket = self.call(move || sockets::open(transport, to.ip()))?;
        if let Some(from) = from {
            sys::defer_choice_of_port(&socket)?;
            net::bind(&socket, &SocketAddr::new(from, 0))?;
        }
        if transport == Transport::Tcp {
            sockopt::set_tcp_nodelay(&socket, true)?;
            sockets::keep_alive(&socket)?;
        }
        sockets::start_connecting(&socket, to).map(|()| socket)
    }

    /// What binding this address on the host would give. Nothing is sent, and nothing kept.
    pub fn try_bind(&self, transport: Transport, address: SocketAddr) -> Result<()> {
        let socket = self.call(move || sockets::open(transport, address.ip()))?;
        sockopt::set_socket_reuseaddr(&socket, transport == Transport::Tcp)?;
        net::bind(socket, &address)
    }
}
