//! Connections between the nodes of a cluster, up to the point where each end has proved its key.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use donjon_protocol::cluster::Member;
use donjon_protocol::control::Ask;
use donjon_protocol::crypto::{Nonce, PublicKey};
use donjon_protocol::encoding::{Bytes, Deframer, encode};
use donjon_protocol::tls::Tls;
use minicbor::{Decode, Encode};
use parking_lot::Mutex;

use crate::Enclave;

const PATIENCE: Duration = Duration::from_secs(7);

/// What a node is told about its cluster.
#[derive(Encode, Decode)]
pub enum ClusterEvent {
    /// The members' node names by their keys, and the signed roster to pass on to them.
    #[n(0)]
    Roster(#[n(0)] BTreeMap<PublicKey, String>, #[n(1)] Bytes),
    #[n(1)]
    Unreachable(#[n(0)] String),
}

/// Who is at the other end of a new connection.
#[derive(Encode, Decode)]
pub struct PeerNode {
    #[n(0)]
    pub node: String,
    #[n(1)]
    pub key: PublicKey,
    /// Whether this end asked for the connection.
    #[n(2)]
    pub is_dialled: bool,
}

#[derive(Default)]
pub struct Dials(Mutex<Tickets>);

#[derive(Default)]
struct Tickets {
    last: u64,
    /// Of the newest dial to each member.
    newest: BTreeMap<PublicKey, u64>,
}

impl Enclave {
    pub(crate) fn announce_roster(&self) {
        let members = self.cluster.roster().map_or(Vec::new(), |it| it.members.clone());
        let nodes = members.into_iter().map(|it| it.credentials);
        let nodes = nodes.filter_map(|it| Some((it.key, it.node?))).collect();
        let signed = self.cluster.signed_roster().map(|it| encode(&it)).unwrap_or_default();
        self.image.cluster_event(ClusterEvent::Roster(nodes, signed.into()));
    }

    /// The image gets a connection, or hears that the node is unreachable.
    pub(crate) fn dial_node(&self, node: &str) {
        if self.ask_for_connection(node).is_none() {
            self.image.cluster_event(ClusterEvent::Unreachable(node.into()));
        }
    }

    fn ask_for_connection(&self, node: &str) -> Option<()> {
        let (roster, signed) = (self.cluster.roster()?, self.cluster.signed_roster()?);
        let member =
            roster.members.iter().find(|it| it.credentials.node.as_deref() == Some(node))?;
        let ticket = {
            let tickets = &mut *self.dials.0.lock();
            tickets.last += 1;
            tickets.newest.insert(member.credentials.key, tickets.last);
            tickets.last
        };
        let ask = Ask::Peer { roster: signed, member: member.name.clone(), ticket };
        self.host.ask(&ask).ok().map(drop)
    }

    /// Takes the launcher's connection, which may lead anywhere, or be closed.
    pub(crate) fn dialled(&'static self, ticket: u64, socket: TcpStream) {
        let key = {
            let newest = &mut self.dials.0.lock().newest;
            let key = newest.iter().find(|(_, it)| **it == ticket).map(|(key, _)| *key);
            key.inspect(|key| _ = newest.remove(key))
        };
        let Some(member) = key.and_then(|key| self.cluster.peer(&key)) else { return };
        // Without a thread, Erlang's own timer ends the attempt.
        let _ = crate::spawn("donjon-peer", move || {
            let peer = peer(member, true);
            match self.shake_hands(&socket, peer.key) {
                Some(tls) => self.image.connected(peer, socket, Some(tls)),
                None => self.image.cluster_event(ClusterEvent::Unreachable(peer.node)),
            }
        });
    }

    /// The member has proved its key. It says nothing until it has been welcomed.
    pub(crate) fn welcome(&self, member: Member, mut socket: TcpStream, mut tls: Tls) {
        let Some(roster) = self.cluster.roster() else { return };
        let mut greeting = Vec::new();
        tls.seal(&roster.cluster, &mut greeting);
        if socket.write_all(&greeting).is_ok() {
            self.image.connected(peer(member, false), socket, Some(tls));
        }
    }

    /// Gives `None` unless the other end holds `expected`, and welcomes this one's key.
    fn shake_hands(&self, mut socket: &TcpStream, expected: PublicKey) -> Option<Tls> {
        let mut tls = Tls::client(&self.cluster.key()?).ok()?;
        let (mut inbox, mut outbox) = (Deframer::new(64), Vec::new());
        let mut received = vec![0; 16 << 10];
        socket.set_read_timeout(Some(PATIENCE)).ok()?;
        loop {
            if tls.established().is_some_and(|(key, _)| key != expected) {
                return None;
            }
            if let Some(cluster) = inbox.pop::<Nonce>().ok()? {
                socket.set_read_timeout(None).ok()?;
                return (cluster == self.cluster.roster()?.cluster).then_some(tls);
            }
            tls.drain(&mut outbox);
            socket.write_all(outbox.drain(..).as_slice()).ok()?;
            let length = socket.read(&mut received).ok().filter(|length| *length > 0)?;
            tls.absorb(&received[..length], &mut inbox).ok()?;
        }
    }
}

fn peer(member: Member, is_dialled: bool) -> PeerNode {
    let node = member.credentials.node.unwrap_or_default();
    PeerNode { node, key: member.credentials.key, is_dialled }
}
