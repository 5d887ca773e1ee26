//! A hidden Erlang node that forwards calls to an enclave.
//!
//! It speaks as much of the distribution protocol as calls need. It runs no code for its peers and
//! opens no connection to them, and the enclave checks each call against the node's token.

#![forbid(unsafe_code)]

mod atoms;
mod cookie;
mod epmd;
pub mod handshake;
pub mod message;
mod name;
mod peer;
mod reader;

use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use donjon_erlang_bridge::Dispatcher;
use donjon_protocol::identity::Kind;
use donjon_session::Caller;

pub use cookie::Cookie;
pub use name::NodeName;

/// Each peer costs two threads.
const MAX_PEERS: usize = 1024;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot listen on {0}: {1}")]
    Listen(SocketAddr, io::Error),
    #[error("no epmd is running, and none could be started: {0}; start one with `epmd -daemon`")]
    NoEpmd(io::Error),
    #[error("epmd did not take the node: {0}")]
    Epmd(io::Error),
    #[error("another node on this host is named `{0}`; choose another name")]
    NameTaken(String),
    #[error("cannot use {0}: {1}; give a cookie with --cookie-file")]
    CookieFile(String, io::Error),
}

pub struct Settings {
    pub name: NodeName,
    pub cookie: Cookie,
    /// By default loopback, and any port.
    pub listen: Option<SocketAddr>,
    pub caller: Caller,
    pub kind: Kind,
    /// Is called with messages for the operator.
    pub notice: fn(String),
}

pub struct HiddenNode {
    listener: TcpListener,
    registration: TcpStream,
    shared: Arc<NodeState>,
}

/// All that the distribution protocol needs to know of this node.
pub struct NodeIdentity {
    /// The full name, `NAME@HOST`.
    pub name: String,
    pub creation: u32,
    pub cookie: Cookie,
    pub kind: Kind,
    pub atoms: atoms::AtomBudget,
}

struct NodeState {
    local: NodeIdentity,
    dispatcher: Arc<Dispatcher>,
    notice: fn(String),
    peers: AtomicUsize,
}

impl HiddenNode {
    /// Listens, and tells epmd so.
    pub fn start(settings: Settings) -> Result<Self, Error> {
        let Settings { name, cookie, listen, caller, kind, notice } = settings;
        let (host, loopback) = name.host(listen.is_none_or(|it| it.ip().is_loopback()));
        let address = listen.unwrap_or((IpAddr::from(loopback), 0).into());
        let listener = TcpListener::bind(address).map_err(|it| Error::Listen(address, it))?;
        let port = listener.local_addr().map_err(|it| Error::Listen(address, it))?.port();
        let (registration, creation) = epmd::start_and_register(name.alive(), port, notice)?;
        let name = format!("{}@{host}", name.alive());
        let shared = Arc::new(NodeState {
            local: NodeIdentity {
                name,
                creation,
                cookie,
                kind,
                atoms: atoms::AtomBudget::default(),
            },
            dispatcher: Dispatcher::new(caller),
            notice,
            peers: AtomicUsize::new(0),
        });
        Ok(Self { listener, registration, shared })
    }

    pub fn name(&self) -> &str {
        &self.shared.local.name
    }

    pub fn address(&self) -> SocketAddr {
        self.listener.local_addr().expect("it had one at the start")
    }

    pub fn serve(self) -> ! {
        let port = self.address().port();
        let Self { listener, registration, shared } = self;
        let alive = shared.local.name.split('@').next().unwrap_or_default().to_owned();
        std::thread::spawn(move || epmd::stay_registered(registration, &alive, port));
        loop {
            match listener.accept() {
                Ok((socket, from)) if shared.peers.load(Ordering::Relaxed) < MAX_PEERS => {
                    let slot = PeerSlot::take(&shared);
                    // Without a thread the connection closes, and the peer tries again.
                    let _ = std::thread::Builder::new().spawn(move || slot.serve(socket, from));
                }
                Ok(_) => {}
                // Descriptors have run out, most likely.
                Err(_) => std::thread::sleep(Duration::from_millis(100)),
            }
        }
    }
}

struct PeerSlot(Arc<NodeState>);

impl PeerSlot {
    fn take(node: &Arc<NodeState>) -> Self {
        node.peers.fetch_add(1, Ordering::Relaxed);
        Self(node.clone())
    }

    fn serve(self, socket: TcpStream, from: SocketAddr) {
        let served = (socket.set_nodelay(true))
            .and_then(|()| handshake::accept(&socket, &self.0.local))
            .and_then(|()| peer::serve(socket, &self.0));
        if let Some(error) = served.err().filter(|it| it.kind() == io::ErrorKind::InvalidData) {
            (self.0.notice)(format!("dropped the peer at {from}: {error}"));
        }
    }
}

impl Drop for PeerSlot {
    fn drop(&mut self) {
        self.0.peers.fetch_sub(1, Ordering::Relaxed);
    }
}

/// An error that is the peer's fault. The operator is told of it.
fn invalid(why: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why.into())
}
