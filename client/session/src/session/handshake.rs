//! The only way to a [`Session`]: a connection whose evidence is then verified.

use std::net::TcpStream;
use std::path::Path;

use donjon_channel::Offer;
use donjon_collateral::Fetcher;
use donjon_protocol::crypto::Secret;
use donjon_protocol::evidence::{Binding, Evidence};
use donjon_protocol::session::{Answer, Hello, MAX_HELLO};
use donjon_verifier::{Collateral, Expectation, FailedCheck, Quote, Refusal, verify_enclave};
use jiff::Timestamp;

use super::{Features, Session};
use crate::connection::TlsConnection;
use crate::document::SavedEvidence;
use crate::stack::on_own_stack;
use crate::{Error, Result};

/// A connection to something that says it is an enclave. Nothing can be sent on it.
pub struct Handshake {
    connection: TlsConnection,
    binding: Binding,
    /// Not to be trusted before [`Handshake::verify`] has succeeded.
    pub hello: Hello,
}

impl Handshake {
    pub fn begin(socket: TcpStream, key: &Secret) -> Result<Self> {
        Self::offering(socket, key, None)
    }

    pub fn offering(socket: TcpStream, key: &Secret, ring: Option<Offer>) -> Result<Self> {
        on_own_stack(|| Self::greet(socket, key, ring))
    }

    fn greet(socket: TcpStream, key: &Secret, ring: Option<Offer>) -> Result<Self> {
        let (mut connection, binding) = TlsConnection::establish(socket, key, ring)?;
        let too_large = || Error::Untrusted("the enclave's greeting is larger than 1M".into());
        match connection.receive_within(None, MAX_HELLO)?.ok_or_else(too_large)?.body {
            Answer::Hello(hello) => Ok(Self { connection, binding, hello: *hello }),
            // No evidence has been shown, so this fault may be the host's.
            Answer::Fault(fault) => Err(Error::Host(fault)),
            _ => Err(Error::unexpected()),
        }
    }

    /// Collateral for hardware evidence is cached in `cache`.
    pub fn verify(self, expected: &Expectation, cache: &Path) -> Result<Session> {
        on_own_stack(|| self.into_session(expected, cache))
    }

    fn into_session(self, expected: &Expectation, cache: &Path) -> Result<Session> {
        let Self { connection, binding, hello } = self;
        let attestation = hello.attestation;
        let judge = |collateral: Option<&Collateral>, at| {
            verify_enclave(&attestation, &binding, collateral, expected, at)
        };
        let quote = match &attestation.evidence {
            Evidence::Quote(quote) => Quote::parse(quote).ok(),
            Evidence::Simulated { .. } | Evidence::Tpm(_) => None,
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
        let [direct, ledger, key_usage, operations] =
            [hello.direct, hello.ledger, hello.key_usage, hello.operations]
                .map(|it| it == Some(true));
        let features = Features { direct, ledger, key_usage, operations };
        Ok(Session::new(connection, attested, evidence, hello.roster, features))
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
        refusal
            .reasons()
            .iter()
            .any(|it| matches!(it.check(), FailedCheck::Collateral | FailedCheck::Validity))
    };
    match judge(&collateral, time()) {
        Err(refusal) if may_be_stale(&refusal) => {
            let collateral = fetcher.refresh(quote, Fetcher::TIMEOUT).map_err(|_| refusal)?;
            Ok((judge(&collateral, time())?, collateral))
        }
        verdict => Ok((verdict?, collateral)),
    }
}
