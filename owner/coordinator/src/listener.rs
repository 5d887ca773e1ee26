//! Accepts connections, and serves each on a thread of its own.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use donjon_protocol::coordinator::{BANNER, CoordinatorAnswer, MAX_COORDINATOR_MESSAGE};
use donjon_protocol::tls::MessageStream;
use parking_lot::Mutex;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::Coordinator;
use crate::requests::CoordinatorClient;

/// The most connections that have shown neither an owner's key nor evidence. Past this, the oldest
/// is closed. After a restart, every enclave connects within two seconds.
const MAX_STRANGERS: usize = 2048;
/// An enclave speaks every two seconds.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

impl Coordinator {
    pub fn serve(self: &Arc<Self>, listener: TcpListener) -> anyhow::Result<()> {
        let limit = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
        let room = MAX_STRANGERS.min(limit.maximum.unwrap_or(u64::MAX) as usize / 2);
        // The standard library's backlog is too short for many enclaves at once.
        rustix::net::listen(&listener, 4096)?;
        let coordinator = self.clone();
        let strangers = Arc::new(Mutex::new(BTreeMap::<u64, Arc<TcpStream>>::new()));
        Ok(donjon_launcher::spawn("listener", move || {
            for (number, socket) in (0..).zip(listener.incoming()) {
                let Ok(socket) = socket.map(Arc::new) else {
                    donjon_launcher::pause_after_failed_accept();
                    continue;
                };
                let mut waiting = strangers.lock();
                if waiting.len() >= room
                    && let Some((_, oldest)) = waiting.pop_first()
                {
                    let _ = oldest.shutdown(Shutdown::Both);
                }
                waiting.insert(number, socket.clone());
                drop(waiting);
                let (coordinator, others) = (coordinator.clone(), strangers.clone());
                let spawned = donjon_launcher::spawn("client", move || {
                    let unlist = || drop(others.lock().remove(&number));
                    coordinator.counters.connections.fetch_add(1, Relaxed);
                    let _ = coordinator.converse(&socket, unlist);
                    coordinator.counters.connections.fetch_sub(1, Relaxed);
                    unlist();
                });
                if spawned.is_err() {
                    strangers.lock().remove(&number);
                }
            }
        })?)
    }

    /// A fault ends the connection. `on_known` is called once the client is no stranger.
    fn converse(&self, mut socket: &TcpStream, on_known: impl FnOnce()) -> io::Result<()> {
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(IDLE_TIMEOUT))?;
        socket.set_write_timeout(Some(IDLE_TIMEOUT))?;
        socket.write_all(BANNER)?;
        let mut stream = MessageStream::accept(socket, &self.acceptor, MAX_COORDINATOR_MESSAGE)?;
        let (mut request, mut on_known) = (stream.receive()?, Some(on_known));
        let mut client = CoordinatorClient::new(
            self,
            socket.peer_addr()?,
            (stream.peer, stream.binding),
            &request,
        );
        loop {
            let answer = client.answer(request);
            stream.send(&answer)?;
            if let CoordinatorAnswer::Fault(_) = answer {
                return Ok(());
            } else if let Some(on_known) = on_known.take_if(|_| client.is_known) {
                on_known();
            }
            request = stream.receive()?;
        }
    }
}
