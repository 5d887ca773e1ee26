//! The node's connections to its cluster, whose other ends the core has already identified.
//!
//! `donjon_link.erl` does the reading and writing, and comes here only to seal and to open.

use std::collections::BTreeMap;
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use donjon_core::{ClusterEvent, PeerNode, ServiceRequest};
use donjon_erlang_terms as term;
use donjon_protocol::crypto::PublicKey;
use donjon_protocol::tls::Tls;
use donjon_protocol::value::Value;
use parking_lot::{Mutex, RwLock};

use crate::nif::ErlNifPid;

pub static PEERS: ClusterLinks = ClusterLinks {
    cluster_process: Mutex::new(None),
    members: Mutex::new(BTreeMap::new()),
    links: RwLock::new(BTreeMap::new()),
    last_id: AtomicU64::new(0),
};

pub struct ClusterLinks {
    /// The process of `donjon_cluster.erl`.
    cluster_process: Mutex<Option<ErlNifPid>>,
    members: Mutex<BTreeMap<PublicKey, String>>,
    links: RwLock<BTreeMap<u64, Arc<PeerLink>>>,
    last_id: AtomicU64,
}

pub struct PeerLink {
    /// The emulator uses this socket's descriptor, and never closes it.
    socket: TcpStream,
    peer: PublicKey,
    /// `None` where the core does the encryption.
    tls: Option<Mutex<Tls>>,
    /// False once the peer is expelled. A hang-up is not enough, since an untrusted kernel could go
    /// on delivering bytes.
    is_open: AtomicBool,
}

impl ClusterLinks {
    /// The node has started, perhaps anew after `init:restart`.
    pub fn attach(&self, cluster_process: ErlNifPid) {
        *self.cluster_process.lock() = Some(cluster_process);
        self.links.write().clear();
        let _ = donjon_workload::ask(ServiceRequest::Roster);
    }

    fn notify(&self, event: &str, details: impl IntoIterator<Item = Value>) -> bool {
        let message = [Value::Atom(event.into())].into_iter().chain(details).collect();
        let cluster_process = *self.cluster_process.lock();
        cluster_process.is_some_and(|cluster_process| {
            cluster_process.send(&term::encode(&Value::Tuple(message)))
        })
    }

    pub fn handle_event(&self, event: ClusterEvent) {
        match event {
            ClusterEvent::Unreachable(node) => _ = self.notify("unreachable", [Value::Atom(node)]),
            ClusterEvent::Roster(listed, signed) => {
                let mut members = self.members.lock();
                *members = listed;
                let links = self.links.read();
                links
                    .values()
                    .filter(|it| !members.contains_key(&it.peer))
                    .for_each(|it| it.expel());
                let nodes = members.values().cloned().map(Value::Atom).collect();
                self.notify("roster", [Value::List(nodes), Value::Bytes(signed.into())]);
            }
        }
    }

    /// `None` once the link's peer has been expelled.
    pub fn link(&self, id: u64) -> Option<Arc<PeerLink>> {
        self.links.read().get(&id).filter(|link| link.is_open.load(Relaxed)).cloned()
    }

    /// Closes the descriptor, which the emulator must have let go of.
    pub fn release(&self, id: u64) {
        self.links.write().remove(&id);
    }

    pub fn adopt(&self, peer: PeerNode, socket: TcpStream, tls: Option<Tls>) {
        let members = self.members.lock();
        // The peer may have been expelled during the handshake.
        if !members.contains_key(&peer.key) {
            return;
        }
        let id = self.last_id.fetch_add(1, Relaxed);
        let family = match socket.local_addr() {
            Ok(SocketAddr::V4(_)) => "inet",
            Ok(SocketAddr::V6(_)) => "inet6",
            Err(_) => "local",
        };
        let details = [
            Value::Atom(peer.node),
            (id as i64).into(),
            i64::from(socket.as_raw_fd()).into(),
            Value::Atom(family.into()),
        ];
        let link =
            PeerLink { socket, peer: peer.key, tls: tls.map(Mutex::new), is_open: true.into() };
        self.links.write().insert(id, link.into());
        if !self.notify(if peer.is_dialled { "dialled" } else { "accepted" }, details) {
            self.release(id);
        }
    }
}

impl PeerLink {
    pub fn hang_up(&self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }

    fn expel(&self) {
        self.is_open.store(false, Relaxed);
        self.hang_up();
    }

    pub fn seal(&self, plain: &[u8], sealed: &mut Vec<u8>) {
        match &self.tls {
            Some(tls) => tls.lock().seal_bytes(plain, sealed),
            None => sealed.extend_from_slice(plain),
        }
    }

    /// Gives false if the bytes were tampered with.
    pub fn open(&self, sealed: &[u8], plain: &mut Vec<u8>) -> bool {
        match &self.tls {
            Some(tls) => tls.lock().open_bytes(sealed, |it| plain.extend_from_slice(it)).is_ok(),
            None => {
                plain.extend_from_slice(sealed);
                true
            }
        }
    }
}
