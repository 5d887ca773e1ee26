//! The enclave's connection to its coordinator. The launcher makes it, and it may lead anywhere.

use std::io;
use std::net::TcpStream;
use std::sync::mpsc;
use std::time::Duration;

use donjon_protocol::control::Ask;
use donjon_protocol::coordinator::{
    CoordinatorAddress, CoordinatorAnswer, CoordinatorRequest, CoordinatorTask,
    MAX_COORDINATOR_MESSAGE,
};
use donjon_protocol::fault::{Fault, FaultKind};
use donjon_protocol::identity::Identity;
use donjon_protocol::tls::MessageStream;

use crate::evidence::Attester;
use crate::host::HostCalls;

/// Longer than a launcher takes to try every address.
const DIAL_TIMEOUT: Duration = Duration::from_secs(15);
/// Longer than a coordinator takes to try three members of etcd.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(8);
/// The coordinator may wait a minute for the vendor's collateral.
const VERDICT_TIMEOUT: Duration = Duration::from_secs(75);

pub struct CoordinatorConnection {
    pub identity: &'static Identity,
    pub address: &'static CoordinatorAddress,
    pub host: &'static HostCalls,
    pub attester: &'static Attester,
    pub dialled: mpsc::Receiver<TcpStream>,
    /// Counts the dials, so that each begins at another address.
    pub dials: u64,
    pub stream: Option<MessageStream<TcpStream>>,
}

impl CoordinatorConnection {
    /// A connection that fails is replaced once, since the coordinator may only have restarted.
    pub fn ask(&mut self, task: &CoordinatorTask) -> Result<CoordinatorAnswer, Fault> {
        let was_open = self.stream.is_some();
        match self.ask_once(task) {
            Err(fault) if was_open && fault.kind == FaultKind::Host => self.ask_once(task),
            answer => answer,
        }
    }

    fn ask_once(&mut self, task: &CoordinatorTask) -> Result<CoordinatorAnswer, Fault> {
        let open = self.stream.take().map_or_else(|| self.dial(), Ok);
        let answered = open.and_then(|mut stream| Ok((self.ask_on(&mut stream, task)?, stream)));
        match answered {
            Err(error) => Err(Fault::host(format!("{} cannot be reached: {error}", self.place()))),
            Ok((CoordinatorAnswer::Fault(fault), _)) => Err(match fault.kind {
                FaultKind::State => fault,
                FaultKind::Host => Fault::host(format!("{} cannot serve: {fault}", self.place())),
                _ => Fault::refused(format!("{} refuses: {fault}", self.place())),
            }),
            Ok((answer, stream)) => {
                self.stream = Some(stream);
                Ok(answer)
            }
        }
    }

    fn place(&self) -> String {
        format!("the coordinator at {}", self.address.place())
    }

    fn ask_on(
        &self,
        stream: &mut MessageStream<TcpStream>,
        task: &CoordinatorTask,
    ) -> io::Result<CoordinatorAnswer> {
        let (owner, name) = (self.identity.owner, &self.identity.name);
        let name = name.as_ref().ok_or(io::Error::other("a run has no coordinator"))?;
        let request = |task| CoordinatorRequest { owner, name: name.clone(), task };
        let answer = stream.exchange(&request(task.clone()))?;
        let CoordinatorAnswer::WantsEvidence = answer else { return Ok(answer) };
        let attestation = self.attester.attest(&stream.binding.for_coordinator());
        let evidence =
            request(CoordinatorTask::Attest(attestation.map_err(io::Error::other)?.into()));
        stream.get_ref().set_read_timeout(Some(VERDICT_TIMEOUT))?;
        let verdict = stream.exchange(&evidence)?;
        stream.get_ref().set_read_timeout(Some(ANSWER_TIMEOUT))?;
        match verdict {
            CoordinatorAnswer::Done => stream.exchange(&request(task.clone())),
            refusal => Ok(refusal),
        }
    }

    fn dial(&mut self) -> io::Result<MessageStream<TcpStream>> {
        let silence = || io::Error::other("nothing answers there");
        self.dialled.try_iter().for_each(drop);
        self.host.launcher.ask(&Ask::Coordinator(self.dials))?;
        self.dials += 1;
        let socket = self.dialled.recv_timeout(DIAL_TIMEOUT).map_err(|_| silence())?;
        socket.set_read_timeout(Some(ANSWER_TIMEOUT))?;
        let (key, expected) = (self.attester.signer.key(), self.address.key);
        // A launcher that has reached nothing hands over a connection that is closed.
        MessageStream::connect(socket, key, expected, MAX_COORDINATOR_MESSAGE)
            .map_err(|it| if it.kind() == io::ErrorKind::InvalidData { it } else { silence() })
    }
}
