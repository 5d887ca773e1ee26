//! A TLS connection to an enclave, before and after its evidence has been verified.

use std::io;
use std::net::TcpStream;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use donjon_channel::Offer;
use donjon_collateral::Fetcher;
use donjon_protocol::audit::{Batch, Span};
use donjon_protocol::cluster::{ClusterAnswer, ClusterRequest, Roster};
use donjon_protocol::crypto::{PublicKey, Secret, Signed};
use donjon_protocol::evidence::{Binding, Evidence};
use donjon_protocol::grant::Grant;
use donjon_protocol::keys::{KeyAnswer, KeyRequest};
use donjon_protocol::receipt::Receipt;
use donjon_protocol::session::{Answer, CHUNK, Envelope, Hello, LogView, MAX_MESSAGE, Request};
use donjon_protocol::value::Value;
use donjon_protocol::workload::Part;
use donjon_verifier::{
    Attested, Check, Collateral, Expectation, Proof, Quote, Refusal, verify_enclave,
};
use jiff::Timestamp;

use crate::alarm::Alarm;
use crate::connection::{Connection, Wire};
use crate::document::SavedEvidence;
use crate::workload::Workload;
use crate::{Error, Result};

/// A connection to something that says it is an enclave. Nothing can be sent on it.
pub struct Handshake {
    connection: Connection,
    binding: Binding,
    /// Not yet to be believed.
    pub hello: Hello,
}

impl Handshake {
    pub fn begin(socket: TcpStream, key: &Secret) -> Result<Self> {
        Self::offering(socket, key, None)
    }

    pub fn offering(socket: TcpStream, key: &Secret, ring: Option<Offer>) -> Result<Self> {
        let (mut connection, binding) = Connection::establish(socket, key, ring)?;
        match connection.receive(None)?.ok_or_else(Error::unexpected)?.body {
            Answer::Hello(hello) => Ok(Self { connection, binding, hello: *hello }),
            // Without evidence, these are only the host's words.
            Answer::Fault(fault) => Err(Error::Host(fault)),
            _ => Err(Error::unexpected()),
        }
    }

    /// Collateral for hardware evidence is cached in `cache`.
    pub fn verify(self, expected: &Expectation, cache: &Path) -> Result<Session> {
        let Self { connection, binding, hello } = self;
        let attestation = hello.attestation;
        let judge = |collateral: Option<&Collateral>, at| {
            verify_enclave(&attestation, &binding, collateral, expected, at)
        };
        let quote = match &attestation.evidence {
            Evidence::Quote(quote) => Quote::parse(quote).ok(),
            Evidence::Simulated { .. } => None,
        };
        let (attested, collateral) = match quote {
            None => (judge(None, Timestamp::now())?, None),
            Some(quote) => {
                let (attested, collateral) =
                    judge_quote(&quote, cache, None, |it, at| judge(Some(it), at))?;
                (attested, Some(collateral.to_bytes().into()))
            }
        };
        connection.wire.channel().socket().set_read_timeout(None).map_err(Error::lost)?;
        let evidence = SavedEvidence { attestation, binding, collateral };
        Ok(Session {
            connection,
            last_id: 0,
            attested,
            evidence,
            roster: hello.roster,
            alarm: None,
        })
    }
}

/// Judges a quote with collateral from the cache or the vendor, as of `at` or else of now.
pub fn judge_quote<T>(
    quote: &Quote,
    cache: &Path,
    at: Option<Timestamp>,
    judge: impl Fn(&Collateral, Timestamp) -> std::result::Result<T, Refusal>,
) -> Result<(T, Collateral)> {
    // The clock is read after a fetch, since fresh collateral can be seconds old.
    let (fetcher, time) = (Fetcher::from_env(cache), || at.unwrap_or_else(Timestamp::now));
    let collateral = fetcher.fetch(quote, time())?;
    let may_be_stale = |refusal: &Refusal| {
        refusal.reasons().iter().any(|it| matches!(it.check(), Check::Collateral | Check::Validity))
    };
    match judge(&collateral, time()) {
        Err(refusal) if may_be_stale(&refusal) => {
            let collateral = fetcher.refresh(quote, Fetcher::TIMEOUT).map_err(|_| refusal)?;
            Ok((judge(&collateral, time())?, collateral))
        }
        verdict => Ok((verdict?, collateral)),
    }
}

/// A session with an enclave whose evidence has been verified.
pub struct Session {
    connection: Connection,
    last_id: u64,
    attested: Attested,
    evidence: SavedEvidence,
    roster: Option<Signed<Roster>>,
    pub(crate) alarm: Option<Alarm>,
}

impl Session {
    pub fn attested(&self) -> &Attested {
        &self.attested
    }

    /// Who signed the evidence, unless hardware did.
    pub fn simulated_host(&self) -> Option<PublicKey> {
        match self.attested.proof {
            Proof::Simulated { host } => Some(host),
            Proof::Hardware(_) => None,
        }
    }

    pub fn evidence(&self) -> &SavedEvidence {
        &self.evidence
    }

    pub(crate) fn wire(&self) -> (Arc<Wire>, u64) {
        (self.connection.wire.clone(), self.last_id)
    }

    /// Sends more of the current request.
    pub(crate) fn send(&mut self, request: Request) -> Result<()> {
        // An enclave that hangs up has often said why.
        let send = || self.connection.wire.send(self.last_id, request).map_err(Error::lost);
        Alarm::guard(&self.alarm, send).or_else(|error| self.receive().and(Err(error)))
    }

    /// The next answer to the current request.
    pub(crate) fn receive(&mut self) -> Result<Answer> {
        loop {
            let next = Alarm::guard(&self.alarm, || self.connection.receive(None))?;
            match next.ok_or_else(Error::unexpected)? {
                Envelope { id, .. } if id != 0 && id != self.last_id => {}
                Envelope { body: Answer::Fault(fault), .. } => return Err(fault.into()),
                Envelope { body, .. } => return Ok(body),
            }
        }
    }

    pub(crate) fn ask(&mut self, request: Request) -> Result<Answer> {
        self.submit(request)?;
        self.receive()
    }

    /// Sends a request without waiting for its answer, which [`Session::poll`] gives with this id.
    pub fn submit(&mut self, request: Request) -> Result<u64> {
        self.last_id += 1;
        self.send(request).map(|()| self.last_id)
    }

    /// The next answer to any request, if one comes in time. The outer error ends the session.
    pub fn poll(&mut self, patience: Duration) -> Result<Option<(u64, Result<Answer>)>> {
        self.poll_small(patience, MAX_MESSAGE)
    }

    /// Like [`Session::poll`], but an answer of more than `size` bytes is left for a later one.
    pub fn poll_small(
        &mut self,
        patience: Duration,
        size: usize,
    ) -> Result<Option<(u64, Result<Answer>)>> {
        match self.connection.receive_within(Instant::now().checked_add(patience), size)? {
            None => Ok(None),
            Some(Envelope { id: 0, body: Answer::Fault(fault) }) => Err(fault.into()),
            Some(Envelope { id, body: Answer::Fault(fault) }) => Ok(Some((id, Err(fault.into())))),
            Some(Envelope { id, body }) => Ok(Some((id, Ok(body)))),
        }
    }

    /// True in a forked child, which can only drop the session. That does the parent no harm.
    pub fn is_inherited(&self) -> bool {
        self.connection.wire.is_inherited()
    }

    /// Whether it runs over shared memory.
    pub fn is_switchless(&self) -> bool {
        self.connection.wire.channel().is_switchless()
    }

    pub fn key(&mut self, request: KeyRequest) -> Result<KeyAnswer> {
        match self.ask(Request::Key(request))? {
            Answer::Key(answer) => Ok(answer),
            _ => Err(Error::unexpected()),
        }
    }

    pub fn cluster(&mut self, request: ClusterRequest) -> Result<ClusterAnswer> {
        match self.ask(Request::Cluster(request))? {
            Answer::Cluster(answer) => Ok(answer),
            _ => Err(Error::unexpected()),
        }
    }

    /// What a replica showed. Check its signature.
    pub fn roster(&self) -> Option<&Signed<Roster>> {
        self.roster.as_ref()
    }

    /// For an enclave that has said that it restarts, and ends the session as it exits.
    pub fn await_end(&mut self) {
        let _ = self.receive();
    }

    /// Exchanges messages of the image's own. Only the owner may.
    pub fn image_command(&mut self, message: Vec<u8>) -> Result<Vec<u8>> {
        match self.ask(Request::Image(message.into()))? {
            Answer::Image(answer) => Ok(answer.into()),
            _ => Err(Error::unexpected()),
        }
    }

    /// For a request whose only good answer is `Done`.
    pub fn command(&mut self, request: Request) -> Result<()> {
        match self.ask(request)? {
            Answer::Done => Ok(()),
            _ => Err(Error::unexpected()),
        }
    }

    pub fn call(
        &mut self,
        function: &str,
        arguments: Vec<Value>,
        receipt: bool,
    ) -> Result<(Value, Option<Receipt>)> {
        match self.ask(Request::Call {
            function: function.into(),
            arguments: Value::List(arguments),
            receipt,
        })? {
            Answer::Returned(value, receipt) => Ok((value, receipt)),
            _ => Err(Error::unexpected()),
        }
    }

    /// Sends a workload after `opening`, telling `progress` how many of its bytes have gone.
    pub(crate) fn upload(
        &mut self,
        opening: Request,
        workload: &Workload,
        mut progress: impl FnMut(u64),
    ) -> Result<()> {
        self.command(opening)?;
        let (mut batch, mut batched, mut sent) = (Vec::new(), 0, 0);
        workload.each_part(&mut |part| {
            batched += match &part {
                Part::Data(bytes) => {
                    sent += bytes.len() as u64;
                    bytes.len()
                }
                Part::File(_, path) => path.len() + 8,
                Part::Alias(a, b) | Part::Variable(a, b) => a.len() + b.len() + 8,
            };
            batch.push(part);
            if batched >= CHUNK {
                batched = 0;
                self.send(Request::Parts(std::mem::take(&mut batch)))?;
                progress(sent);
            }
            Ok(())
        })?;
        self.send(Request::Parts(batch))?;
        progress(sent);
        self.send(Request::End)
    }

    pub fn logs(
        &mut self,
        view: LogView,
        mut print: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> Result<()> {
        let mut answer = self.ask(Request::Logs(view))?;
        // A reader that has closed its pipe has seen enough.
        while let Answer::Output(_, bytes) = answer
            && print(&bytes).is_ok()
        {
            answer = self.receive()?;
        }
        Ok(())
    }

    /// Not yet checked: see [`donjon_verifier::verify_audit`].
    pub fn audit(&mut self) -> Result<(Vec<Batch>, Signed<Span>)> {
        let (mut batches, mut answer) = (Vec::new(), self.ask(Request::Audit)?);
        loop {
            match answer {
                Answer::AuditBatch(batch) => batches.push(batch),
                Answer::AuditEnd(span) => return Ok((batches, span)),
                _ => return Err(Error::unexpected()),
            }
            answer = self.receive()?;
        }
    }

    pub fn grants(&mut self) -> Result<Vec<Grant>> {
        match self.ask(Request::Grants)? {
            Answer::Grants(grants) => Ok(grants),
            _ => Err(Error::unexpected()),
        }
    }
}
