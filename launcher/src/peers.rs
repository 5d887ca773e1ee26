//! Connects a beam enclave to the other members of its cluster, through their launchers.
//!
//! The enclave chooses no address: its owner has signed them. It gets a connection only once a
//! Donjon has answered on it.

use std::fs::File;
use std::io::{self, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use donjon_protocol::cluster::Roster;
use donjon_protocol::crypto::Signed;
use donjon_protocol::encoding::frame;
use donjon_protocol::hosting::{HostRequest, MAX_HOST_MESSAGE, Response};
use donjon_protocol::identity::{Identity, Kind, Name};
use rustix::io::Errno;

use super::{Egress, Instance};
use crate::frontend::DeadlineStream;

/// The time limit for each address. Erlang allows seven seconds for setting up the whole
/// connection.
const DIAL_TIMEOUT: Duration = Duration::from_secs(3);
const MOST_ADDRESSES: usize = 4;
const MOST_AT_ONCE: usize = 128;

pub struct PeerDialer {
    identity: Identity,
    /// Each dial holds a clone while it lasts, so the reference count tells how many are under way.
    egress: Arc<Egress>,
}

impl PeerDialer {
    pub fn new(identity: &Identity, egress: &Egress) -> Self {
        Self { identity: identity.clone(), egress: egress.clone().into() }
    }

    /// Returns at once. A failure reaches the enclave as a connection that is closed.
    pub fn dial(
        &self,
        enclave: &Arc<Instance>,
        roster: &Signed<Roster>,
        name: Name,
        ticket: u64,
    ) -> io::Result<()> {
        let Identity { kind: Kind::Beam, name: Some(_), pin: None, owner, .. } = self.identity
        else {
            return Err(Errno::PERM.into());
        };
        let roster = roster.verify(&owner).map_err(|_| Errno::ACCESS)?;
        let addresses = roster.member(&name).ok_or(Errno::ACCESS)?.addresses.clone();
        if Arc::strong_count(&self.egress) > MOST_AT_ONCE {
            return Err(Errno::AGAIN.into());
        }
        let (enclave, egress) = (enclave.clone(), self.egress.clone());
        let request = frame(&HostRequest::Connect { owner: Some(owner), name });
        let dialling = crate::spawn("peer", move || {
            let mut addresses = addresses.iter().take(MOST_ADDRESSES);
            let found = addresses.find_map(|it| request_session(connect(it, &egress)?, &request));
            let closed = || Some(OwnedFd::from(UnixStream::pair().ok()?.0).into());
            let _ = found.or_else(closed).map(|socket| enclave.hand_dialled(ticket, &socket));
        });
        dialling.map_err(io::Error::other)
    }
}

fn connect(address: &str, egress: &Egress) -> Option<TcpStream> {
    if address.starts_with('/') {
        let folder = Path::new(address).parent().filter(|_| matches!(egress, Egress::Anywhere))?;
        // The folder's path may be longer than a socket's address can be.
        let folder = File::open(folder).ok()?;
        let socket = UnixStream::connect(format!("/proc/self/fd/{}/socket", folder.as_raw_fd()));
        return Some(OwnedFd::from(socket.ok()?).into());
    }
    let candidates = address.to_socket_addrs().ok()?.take(MOST_ADDRESSES);
    let mut candidates = candidates.filter(|it| egress.allows_peer(*it));
    let socket = candidates.find_map(|it| TcpStream::connect_timeout(&it, DIAL_TIMEOUT).ok())?;
    socket.set_nodelay(true).ok()?;
    Some(socket)
}

fn request_session(mut socket: TcpStream, request: &[u8]) -> Option<TcpStream> {
    socket.write_all(request).ok()?;
    let mut answer = DeadlineStream { client: &socket, deadline: Instant::now() + DIAL_TIMEOUT };
    let Ok(Response::Done) = answer.receive(MAX_HOST_MESSAGE) else { return None };
    socket.set_read_timeout(None).ok().map(|()| socket)
}
