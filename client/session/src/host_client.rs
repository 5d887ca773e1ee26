//! Asks a host for a session, or gives it an order.

use std::fs::File;
use std::io::{self, Write};
use std::net::TcpStream;
use std::time::Duration;

use donjon_protocol::backup::Piece;
use donjon_protocol::crypto::{Digest, Nonce, PublicKey, Secret};
use donjon_protocol::encoding::{Bytes, Cbor, frame, read_frame};
use donjon_protocol::fault::FaultKind;
use donjon_protocol::hosting::{
    EnclaveStatus, HostRequest, MAX_HOST_MESSAGE, Order, Response, SignedOrder, Task,
};
use donjon_protocol::identity::Name;

use crate::{Address, Error, Result};

pub struct HostClient(TcpStream);

impl HostClient {
    pub fn connect(address: &Address) -> Result<Self> {
        address.dial().map(Self)
    }

    /// Gives up on a host that is silent for longer than any launch takes.
    pub fn impatient(self) -> Result<Self> {
        let limit = Some(Duration::from_secs(300));
        self.0.set_read_timeout(limit).and(self.0.set_write_timeout(limit)).map_err(Error::lost)?;
        Ok(self)
    }

    pub(crate) fn over(socket: TcpStream) -> Self {
        Self(socket)
    }

    fn exchange(&mut self, message: &impl Cbor) -> Result<Response> {
        self.0.write_all(&frame(message)).map_err(Error::lost)?;
        self.receive()
    }

    fn receive(&mut self) -> Result<Response> {
        match read_frame(&self.0, MAX_HOST_MESSAGE) {
            Ok(Response::Fault(fault)) => Err(Error::Host(fault)),
            Ok(response) => Ok(response),
            Err(error) if error.kind() == io::ErrorKind::InvalidData => Err(Error::Input(
                "what answers at that address is not `donjon launch` or `donjon serve`".into(),
            )),
            Err(error) => Err(Error::lost(format!("the host did not answer: {error}"))),
        }
    }

    /// Gives the connection, on which a session can now begin.
    pub fn request_session(mut self, owner: PublicKey, name: &Name) -> Result<TcpStream> {
        done(self.exchange(&HostRequest::Connect { owner: Some(owner), name: name.clone() })?)
            .map(|()| self.0)
    }

    /// If any `hosts` are given, the challenge must be one of theirs. Otherwise a server could relay
    /// another server's challenge, and obtain an order that is valid there.
    fn order(&mut self, key: &Secret, hosts: &[PublicKey], task: Task) -> Result<Response> {
        let Response::Challenge(challenge) = self.exchange(&HostRequest::Manage)? else {
            return Err(Error::unexpected());
        };
        if let Some(host) = hosts.first().filter(|_| !hosts.contains(&challenge.host)) {
            return Err(Error::Untrusted(format!(
                "the host's key is {}, not {host}; if `donjon whoami --host` prints the former \
                 there, name it with --trust-simulated to `start` or `connect`",
                challenge.host
            )));
        }
        self.exchange(&SignedOrder {
            user: key.public_key(),
            order: key.sign(&Order { challenge, task }),
        })
    }

    /// For the tasks `Stop` and `Remove`.
    pub fn command(mut self, key: &Secret, hosts: &[PublicKey], task: Task) -> Result<()> {
        done(self.order(key, hosts, task)?)
    }

    pub fn inspect(mut self, key: &Secret, name: &Name) -> Result<EnclaveStatus> {
        self.0.set_read_timeout(Some(Duration::from_secs(10))).map_err(Error::lost)?;
        match self.order(key, &[], Task::Inspect(name.clone()))? {
            Response::EnclaveStatus(status) => Ok(status),
            _ => Err(Error::unexpected()),
        }
    }

    /// Has a server start a bundle. `bundle` gives its file, if the server lacks it. For a nameless
    /// enclave, a session can begin on the connection that is given back.
    pub fn launch<E: From<Error>>(
        self,
        key: &Secret,
        hosts: &[PublicKey],
        label: &[u8],
        bundle: impl FnOnce() -> std::result::Result<File, E>,
        progress: impl FnMut(u64, u64),
    ) -> std::result::Result<TcpStream, E> {
        let task = Task::Launch(Digest::of(label));
        Ok(self.order_with_bundle(key, hosts, task, label, bundle, progress)?.into_socket())
    }

    /// For any task that names a label.
    pub fn order_with_bundle<E: From<Error>>(
        mut self,
        key: &Secret,
        hosts: &[PublicKey],
        task: Task,
        label: &[u8],
        bundle: impl FnOnce() -> std::result::Result<File, E>,
        mut progress: impl FnMut(u64, u64),
    ) -> std::result::Result<Self, E> {
        done(self.order(key, hosts, task)?)?;
        let mut response = self.exchange(&Bytes::from(label.to_vec()))?;
        if let Response::SendBundle = response {
            let bundle = bundle()?;
            let size = bundle.metadata().map_err(Error::lost)?.len();
            done(self.exchange(&size)?)?;
            let mut sent = 0;
            while let step @ 1.. =
                io::copy(&mut io::Read::take(&bundle, 1 << 20), &mut self.0).map_err(Error::lost)?
            {
                sent += step;
                progress(sent, size);
            }
            response = self.receive()?;
        }
        Ok(done(response).map(|()| self)?)
    }

    pub fn into_socket(self) -> TcpStream {
        self.0
    }

    /// After the order `Restore`, waits until the host agrees to take the pieces.
    pub fn await_go_ahead(&mut self) -> Result<()> {
        done(self.receive()?)
    }

    pub fn send_piece(&mut self, piece: Piece) -> Result<()> {
        // A host that hangs up has often sent its reason first, which is the better error.
        let sent = self.0.write_all(&frame(&Some(piece))).map_err(Error::lost);
        sent.or_else(|error| self.receive().and(Err(error)))
    }

    /// Has the host put the pieces in place.
    pub fn end_restore(mut self) -> Result<HostKind> {
        HostKind::from_answer(self.exchange(&None::<Piece>)?)
    }

    /// `None` if the restore has not taken place, and now never will.
    pub fn restored(
        mut self,
        key: &Secret,
        hosts: &[PublicKey],
        name: &Name,
        id: Nonce,
    ) -> Result<Option<HostKind>> {
        match self.order(key, hosts, Task::Restored(name.clone(), id)) {
            Err(Error::Host(fault)) if fault.kind == FaultKind::Missing => Ok(None),
            answer => HostKind::from_answer(answer?).map(Some),
        }
    }
}

/// Which command a host runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HostKind {
    Serve,
    Launch,
}

impl HostKind {
    fn from_answer(response: Response) -> Result<Self> {
        match response {
            Response::EnclaveStatus(_) => Ok(Self::Launch),
            other => done(other).map(|()| Self::Serve),
        }
    }
}

fn done(response: Response) -> Result<()> {
    if matches!(response, Response::Done) { Ok(()) } else { Err(Error::unexpected()) }
}
