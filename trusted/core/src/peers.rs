//! Connections between the nodes of a cluster, up to the point where each end has proved its key.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use donjon_protocol::cluster::Member;
use donjon_protocol::control::Ask;
use donjon_protocol::crypto::{Nonce, PublicKey};
use donjon_protocol::encoding::Deframer;
use donjon_protocol::tls::Tls;
use parking_lot::Mutex;

use crate::cluster::ClusterState;
use crate::common::CommonParts;
use crate::image::{ClusterEvent, PeerNode};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(7);

pub struct PeerConnector {
    common: CommonParts,
    cluster: &'static ClusterState,
    tickets: Mutex<DialTickets>,
}

/// The launcher hands a dial's ticket back with the connection.
#[derive(Default)]
struct DialTickets {
    last: u64,
    /// The ticket of the newest dial to each member.
    newest: BTreeMap<PublicKey, u64>,
}

impl PeerConnector {
    pub fn new(common: CommonParts, cluster: &'static ClusterState) -> Self {
        Self { common, cluster, tickets: Mutex::default() }
    }

    fn report_unreachable(&self, name: String) {
        if let Some(node) = self.common.image.node {
            node.cluster_event(ClusterEvent::Unreachable(name));
        }
    }

    fn hand_over(&self, peer: PeerNode, socket: TcpStream, tls: Tls) {
        if let Some(node) = self.common.image.node {
            node.connected(peer, socket, Some(tls));
        }
    }

    /// The image gets a connection, or hears that the node is unreachable.
    pub fn dial_node(&self, node: &str) {
        if self.ask_for_connection(node).is_none() {
            self.report_unreachable(node.into());
        }
    }

    fn ask_for_connection(&self, node: &str) -> Option<()> {
        let (roster, signed) = (self.cluster.roster()?, self.cluster.signed_roster()?);
        let member =
            roster.members.iter().find(|it| it.credentials.node.as_deref() == Some(node))?;
        let ticket = {
            let tickets = &mut *self.tickets.lock();
            tickets.last += 1;
            tickets.newest.insert(member.credentials.key, tickets.last);
            tickets.last
        };
        let ask = Ask::Peer { roster: signed, member: member.name.clone(), ticket };
        self.common.host.launcher.ask(&ask).ok().map(drop)
    }

    /// Takes the launcher's connection, which may lead anywhere, or be closed.
    pub fn dialled(&'static self, ticket: u64, socket: TcpStream) {
        let key = {
            let newest = &mut self.tickets.lock().newest;
            let key = newest.iter().find(|(_, it)| **it == ticket).map(|(key, _)| *key);
            key.inspect(|key| _ = newest.remove(key))
        };
        let Some(member) = key.and_then(|key| self.cluster.peer(&key)) else { return };
        // Without a thread, Erlang's own timer ends the attempt.
        let _ = crate::spawn("donjon-peer", move || {
            let peer = peer(member, true);
            match self.shake_hands(&socket, peer.key) {
                Some(tls) => self.hand_over(peer, socket, tls),
                None => self.report_unreachable(peer.node),
            }
        });
    }

    /// Takes a connection from a member that has proved its key. The member sends nothing until it
    /// has read the cluster's id.
    pub fn welcome(&self, member: Member, mut socket: TcpStream, mut tls: Tls) {
        let Some(roster) = self.cluster.roster() else { return };
        let mut greeting = Vec::new();
        tls.seal(&roster.cluster, &mut greeting);
        if socket.write_all(&greeting).is_ok() {
            self.hand_over(peer(member, false), socket, tls);
        }
    }

    /// Returns `None` unless the other end proves the key `expected`, and accepts this enclave's
    /// key.
    fn shake_hands(&self, mut socket: &TcpStream, expected: PublicKey) -> Option<Tls> {
        let mut tls = Tls::client(&self.cluster.key()?).ok()?;
        let (mut inbox, mut outbox) = (Deframer::new(64), Vec::new());
        let mut received = vec![0; 16 << 10];
        socket.set_read_timeout(Some(HANDSHAKE_TIMEOUT)).ok()?;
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
