//! A second connection, on which a local caller's plain calls reach the workload's own process.
//!
//! Only one of a session's two connections has requests under way at a time, so they keep their
//! order, and an answer is awaited on just one.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use donjon_channel::{Offer, descriptor};
use donjon_protocol::crypto::Secret;
use donjon_protocol::session::{Answer, Direct, Envelope, LogView, MAX_MESSAGE, Request};
use donjon_protocol::value::Value;
use rustix::net::RecvFlags;

use super::Session;
use crate::connection::TlsConnection;
use crate::{Error, Result};

/// How long the core may take to say why the workload has ended.
const REASON_PATIENCE: Duration = Duration::from_secs(15);

pub struct DirectPath {
    connection: TlsConnection,
    terms: Direct,
    /// How many calls have been sent on this connection and not yet answered.
    pending: usize,
    /// The requests that have been sent to the core and not answered.
    at_the_core: BTreeSet<u64>,
    /// Answers that were read early, because a request to the core had to wait for them.
    taken: VecDeque<Envelope<Answer>>,
}

impl Session {
    /// Opens the direct connection if the enclave offers one. If that fails, calls go through the
    /// core.
    pub(crate) fn open_direct(&mut self) -> Result<()> {
        if !self.features.direct {
            return Ok(());
        }
        let key = Secret::random();
        self.submit(Request::Direct(key.public_key()))?;
        let (mut socket, core_socket) = (None, self.connection.wire.channel().socket());
        // Zero bytes only wake a reader of the ring. The new socket arrives with the one byte that
        // is not zero.
        let mut byte = [0];
        while byte == [0]
            && let Ok(1) = rustix::io::retry_on_intr(|| {
                descriptor::receive(core_socket, &mut byte, &mut socket, RecvFlags::empty())
            })
        {}
        let terms = match self.next_answer(None, MAX_MESSAGE)?.ok_or_else(Error::unexpected)? {
            Envelope { id: 0, body: Answer::Fault(fault) } => return Err(fault.into()),
            Envelope { body: Answer::Direct(terms), .. } => terms,
            _ => return Ok(()),
        };
        let opened = socket.and_then(|socket| {
            let (mut connection, _) =
                TlsConnection::establish(socket.into(), &key, Offer::new().ok()).ok()?;
            connection.receive(None).ok()?;
            (connection.wire.peer() == Some(terms.key)).then_some(connection)
        });
        let (pending, at_the_core, taken) = Default::default();
        self.direct =
            opened.map(|connection| DirectPath { connection, terms, pending, at_the_core, taken });
        Ok(())
    }

    /// Sends a new request directly if that is possible, and otherwise to the core.
    pub(super) fn route(&mut self, request: Request) -> Result<()> {
        let Some(direct) = &mut self.direct else { return self.send(request) };
        if direct.carries(&request) {
            direct.pending += 1;
            let sent = direct.connection.wire.send(self.last_id, request).map_err(Error::lost);
            // A workload that hangs up has often left a reason, which is the better error.
            return sent.or_else(|error| self.receive().and(Err(error)));
        }
        direct.at_the_core.insert(self.last_id);
        while let Some(direct @ DirectPath { pending: 1.., .. }) = &mut self.direct {
            match direct.receive(None, MAX_MESSAGE) {
                Ok(answer) => direct.taken.extend(answer),
                Err(error) => return Err(self.reason_for(error)),
            }
        }
        // A followed log never ends, so every later request must go through the core too.
        if let (Request::Logs(LogView::Follow, _), Some(direct)) = (&request, &mut self.direct) {
            direct.at_the_core.insert(u64::MAX);
        }
        self.send(request)
    }

    pub(super) fn next_answer(
        &mut self,
        deadline: Option<Instant>,
        size: usize,
    ) -> Result<Option<Envelope<Answer>>> {
        let Some(direct) = &mut self.direct else {
            return self.connection.receive_within(deadline, size);
        };
        if let Some(answer) = direct.taken.pop_front() {
            return Ok(Some(answer));
        } else if direct.pending > 0 {
            return direct.receive(deadline, size).map_err(|error| self.reason_for(error));
        }
        let answer = self.connection.receive_within(deadline, size)?;
        let is_last =
            |it: &&Envelope<Answer>| !matches!(it.body, Answer::Output(..) | Answer::AuditBatch(_));
        answer.iter().filter(is_last).for_each(|it| _ = direct.at_the_core.remove(&it.id));
        Ok(answer)
    }

    /// When the workload ends or a grant is revoked, the core says so on its own connection.
    fn reason_for(&mut self, error: Error) -> Error {
        self.direct = None;
        let deadline = Instant::now() + REASON_PATIENCE;
        match matches!(error, Error::Lost(_)).then(|| self.connection.receive(Some(deadline))) {
            Some(Ok(Some(Envelope { id: 0, body: Answer::Fault(fault) }))) => fault.into(),
            _ => error,
        }
    }
}

impl DirectPath {
    fn carries(&self, request: &Request) -> bool {
        self.at_the_core.is_empty()
            && matches!(request, Request::Call { function, arguments: Value::List(_), receipt: false }
                if self.terms.carries(function))
    }

    fn receive(
        &mut self,
        deadline: Option<Instant>,
        size: usize,
    ) -> Result<Option<Envelope<Answer>>> {
        let answer = self.connection.receive_within(deadline, size)?;
        self.pending -= usize::from(answer.is_some());
        Ok(answer)
    }
}
