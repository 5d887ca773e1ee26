//! The node's connections to its cluster: who is at the other end, and TLS.
//!
//! `donjon_link.erl` does the reading and writing, and comes here only to seal and to open.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use donjon_beam_launch::term;
use donjon_protocol::cluster::Member;
use donjon_protocol::crypto::{Nonce, PublicKey};
use donjon_protocol::encoding::{Deframer, decode, encode};
use donjon_protocol::tls::Tls;
use donjon_protocol::value::Value;
use parking_lot::{Mutex, RwLock};

use crate::enclave;
use crate::nif::Process;

const PATIENCE: Duration = Duration::from_secs(7);

pub static PEERS: Peers = Peers {
    keeper: Mutex::new(None),
    links: RwLock::new(BTreeMap::new()),
    dials: Mutex::new(BTreeMap::new()),
    last_id: AtomicU64::new(0),
};

pub struct Peers {
    /// The process of `donjon_cluster.erl`.
    keeper: Mutex<Option<Process>>,
    links: RwLock<BTreeMap<u64, Arc<Link>>>,
    /// The ticket of the newest dial to each member.
    dials: Mutex<BTreeMap<PublicKey, u64>>,
    last_id: AtomicU64,
}

pub struct Link {
    /// The emulator uses its descriptor, and never closes it.
    socket: TcpStream,
    peer: PublicKey,
    pub tls: Mutex<Tls>,
}

impl Peers {
    /// The node has started, perhaps anew after `init:restart`.
    pub fn attach(&self, keeper: Process) {
        *self.keeper.lock() = Some(keeper);
        self.links.write().clear();
        self.roster_changed();
    }

    fn tell(&self, event: &str, details: impl IntoIterator<Item = Value>) -> bool {
        let message = [Value::Atom(event.into())].into_iter().chain(details).collect();
        let keeper = *self.keeper.lock();
        keeper.is_some_and(|keeper| keeper.send(&term::encode(&Value::Tuple(message))))
    }

    pub fn roster_changed(&self) {
        let cluster = &enclave().cluster;

        self.links
            .read()
            .values()
            .filter(|it| cluster.peer(&it.peer).is_none())
            .for_each(|it| it.hang_up());
        let members = cluster.roster().map_or(Vec::new(), |it| it.members.clone());
        let nodes = members.into_iter().flat_map(|it| it.credentials.node).map(Value::Atom);
        let signed = cluster.signed_roster().map(|it| encode(&it)).unwrap_or_default();
        self.tell("roster", [Value::List(nodes.collect()), Value::Bytes(signed)]);
    }

    /// A roster that another node has passed on. One that is not the owner's counts for nothing.
    pub fn hear_of(&self, signed: &[u8]) {
        let _ = decode(signed).map(|signed| enclave().hear_of(signed));
    }

    pub fn link(&self, id: u64) -> Option<Arc<Link>> {
        self.links.read().get(&id).cloned()
    }

    /// Closes the descriptor, which the emulator must have let go of.
    pub fn release(&self, id: u64) {
        self.links.write().remove(&id);
    }

    /// The keeper hears `dialled`, or `unreachable`.
    pub fn dial(&self, node: &[u8]) {
        let members = enclave().cluster.roster().map_or(Vec::new(), |it| it.members.clone());
        let is_meant =
            |it: &Member| it.credentials.node.as_ref().map(String::as_bytes) == Some(node);
        let dialling = members.into_iter().find(is_meant).is_some_and(|member| {
            let ticket = self.last_id.fetch_add(1, Ordering::Relaxed);
            self.dials.lock().insert(member.credentials.key, ticket);
            enclave().dial_peer(&member.name, ticket).is_ok()
        });
        if !dialling {
            self.tell("unreachable", [Value::Atom(String::from_utf8_lossy(node).into())]);
        }
    }

    pub fn dialled(&'static self, ticket: u64, socket: TcpStream) {
        let key = {
            let mut dials = self.dials.lock();
            let key = dials.iter().find(|(_, it)| **it == ticket).map(|(key, _)| *key);
            key.inspect(|key| _ = dials.remove(key))
        };
        let Some(member) = key.and_then(|key| enclave().cluster.peer(&key)) else { return };
        // Without a thread, Erlang's own timer ends the attempt.
        let _ = donjon_core::spawn("donjon-peer", move || match shake_hands(&socket, &member) {
            Some(tls) => self.adopt("dialled", &member, socket, tls),
            None => drop(self.tell("unreachable", member.credentials.node.map(Value::Atom))),
        });
    }

    /// The member has proved its key. It says nothing until it has been welcomed.
    pub fn welcome(&self, member: &Member, mut socket: TcpStream, mut tls: Tls) {
        let Some(roster) = enclave().cluster.roster() else { return };
        let mut greeting = Vec::new();
        tls.seal(&roster.cluster, &mut greeting);
        if socket.write_all(&greeting).is_ok() {
            self.adopt("accepted", member, socket, tls);
        }
    }

    fn adopt(&self, event: &str, member: &Member, socket: TcpStream, tls: Tls) {
        let id = self.last_id.fetch_add(1, Ordering::Relaxed);
        let family = match socket.local_addr() {
            Ok(SocketAddr::V4(_)) => "inet",
            Ok(SocketAddr::V6(_)) => "inet6",
            Err(_) => "local",
        };
        let node = Value::Atom(member.credentials.node.clone().unwrap_or_default());
        let details = [
            node,
            (id as i64).into(),
            i64::from(socket.as_raw_fd()).into(),
            Value::Atom(family.into()),
        ];
        let link = Link { socket, peer: member.credentials.key, tls: tls.into() };
        self.links.write().insert(id, link.into());
        // It may have been expelled during the handshake.
        if enclave().cluster.peer(&member.credentials.key).is_none() || !self.tell(event, details) {
            self.release(id);
        }
    }
}

impl Link {
    pub fn hang_up(&self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }

    /// Under SGX the host could go on delivering after a hang-up, so each read asks again.
    pub fn is_allowed(&self) -> bool {
        enclave().cluster.lists(&self.peer)
    }
}

/// Gives `None` unless the other end holds the member's key, and welcomes this one's.
fn shake_hands(mut socket: &TcpStream, member: &Member) -> Option<Tls> {
    let mut tls = Tls::client(&enclave().cluster.key()?).ok()?;
    let (mut inbox, mut outbox, mut received) = (Deframer::new(64), Vec::new(), vec![0; 16 << 10]);
    socket.set_read_timeout(Some(PATIENCE)).ok()?;
    loop {
        if tls.established().is_some_and(|(key, _)| key != member.credentials.key) {
            return None;
        }
        if let Some(cluster) = inbox.pop::<Nonce>().ok()? {
            return (cluster == enclave().cluster.roster()?.cluster).then_some(tls);
        }
        tls.drain(&mut outbox);
        socket.write_all(outbox.drain(..).as_slice()).ok()?;
        let length = socket.read(&mut received).ok().filter(|length| *length > 0)?;
        tls.absorb(&received[..length], &mut inbox).ok()?;
    }
}
