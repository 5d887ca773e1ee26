//! What a host gives one enclave. The enclave may be a stranger's hostile program.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use donjon_launcher::{CoordinatorDialer, HostServices, Instance, PeerDialer};
use donjon_protocol::control::{Ask, Reply};
use donjon_protocol::crypto::Digest;
use donjon_protocol::evidence::{Evidence, SimulatedReport};
use donjon_protocol::network::Transport;
use parking_lot::Mutex;
use rustix::io::Errno;

use super::{HostKey, SealedFolder};

pub struct LauncherServices {
    /// The digest of the enclave's identity, as the host has measured it.
    pub measurement: Digest,
    /// `None` on hardware, where the launcher vouches for nothing.
    pub key: Option<Arc<HostKey>>,
    pub sealed: Option<Arc<Mutex<SealedFolder>>>,
    pub lends_files: bool,
    pub peers: PeerDialer,
    pub coordinator: CoordinatorDialer,
}

impl HostServices for LauncherServices {
    fn answer(&self, ask: Ask, enclave: &Arc<Instance>) -> io::Result<Reply> {
        let (key, measurement) = (self.key.as_ref().ok_or(Errno::PERM), self.measurement);
        Ok(match ask {
            Ask::Evidence(report_data) => {
                let signing = key?.signing();
                let report = signing.sign(&SimulatedReport { measurement, report_data });
                Reply::Evidence(Evidence::Simulated { host: signing.public_key(), report })
            }
            Ask::SealingKey => {
                Reply::Key(key?.0.derive("donjon simulated sealing 1", &measurement))
            }
            Ask::Peer { roster, member, ticket } => {
                self.peers.dial(enclave, &roster, member, ticket).map(|()| Reply::Done)?
            }
            Ask::Coordinator(first) => {
                self.coordinator.dial(enclave, first).map(|()| Reply::Done)?
            }
            about_files => self.sealed.as_ref().ok_or(Errno::ROFS)?.lock().serve(about_files)?,
        })
    }

    fn observe(&self, _: &Ask) {}

    fn lend(&self, file: &str) -> io::Result<OwnedFd> {
        self.sealed.as_ref().filter(|_| self.lends_files).ok_or(Errno::PERM)?.lock().lend(file)
    }

    fn bind(&self, socket: BorrowedFd, _: Transport, address: SocketAddr) -> io::Result<()> {
        Ok(rustix::net::bind(socket, &address)?)
    }
}
