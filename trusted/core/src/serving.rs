//! What an image needs to serve strangers on ports of its own.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, OwnedFd};

use donjon_protocol::evidence::{Attestation, Binding, report_data};
use donjon_protocol::fault::Fault;

use crate::Enclave;

impl Enclave {
    /// Evidence for the connection that `binding` was derived from. It can take milliseconds.
    pub fn attest(&self, binding: &Binding) -> Result<Attestation, Fault> {
        let (identity, key) = (self.identity.clone(), self.signer.public);
        let evidence =
            self.platform.evidence(&self.host, &report_data(binding, &key, &identity))?;
        Ok(Attestation { evidence, identity, key })
    }

    /// Binds a socket to a port that was measured, and makes it listen.
    pub fn listen_on(
        &self,
        socket: BorrowedFd,
        address: SocketAddr,
        backlog: i32,
    ) -> io::Result<()> {
        self.platform.bind(&self.host, socket, address)?;
        self.listen(socket, backlog).unwrap_or_else(|| Ok(rustix::net::listen(socket, backlog)?))
    }

    /// Connects to one of the host's sockets that was measured. The result does not block.
    pub fn dial(&self, path: &str) -> io::Result<OwnedFd> {
        self.platform.dial(&self.host, path)
    }
}
