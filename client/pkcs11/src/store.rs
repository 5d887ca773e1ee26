//! Requests to a key store, over connections that are made when needed and kept for the next.

use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use cryptoki_sys::*;
use donjon_protocol::fault::FaultKind;
use donjon_protocol::keys::{KeyAnswer, KeyInfo, KeyRequest};
use donjon_protocol::session::{Answer, Request};
use donjon_session::pool::{Exchange, Retries, SessionLease};
use donjon_session::{Caller, Error, Session};

use crate::Result;
use crate::state::token::PLACE_FREED;
use crate::state::{fork, module};
use crate::sys::stderr::explain;

const PATIENCE: Duration = Duration::from_secs(30);
/// Finding an RSA key's primes can take minutes on a busy machine.
const PATIENCE_FOR_CHANGES: Duration = Duration::from_secs(600);
/// How often an interrupted request is sent again, each time on a new connection.
const RETRIES: usize = 3;

/// A place in a token's pool, which is given back when this is dropped.
struct TokenLease {
    slot: CK_SLOT_ID,
    caller: Arc<Caller>,
    /// `None` only while this is being dropped.
    lease: Option<SessionLease>,
}

impl TokenLease {
    /// Waits until the pool has a free place.
    fn take(slot: CK_SLOT_ID) -> Result<Self> {
        let mut module = module::lock()?;
        loop {
            let token = module.token(slot)?;
            let caller = token.caller()?.clone();
            if let lease @ Some(_) = token.lease() {
                return Ok(Self { slot, caller, lease });
            }
            module = PLACE_FREED.wait(module).unwrap_or_else(PoisonError::into_inner);
        }
    }

    fn exchange(&mut self, request: &KeyRequest) -> donjon_session::Result<KeyAnswer> {
        let lease = self.lease.as_mut().expect("only `drop` takes it");
        loop {
            let is_reused = lease.has_session();
            if !is_reused {
                lease.fill(connect_to(self.slot, &self.caller)?);
            }
            let exchange = exchange(lease.session()?, request.clone(), PATIENCE);
            // Replacing a grant ends its sessions, though the new grant may allow this request.
            let was_ended = is_reused && matches!(exchange, Err(Error::Enclave(_)));
            let answer = lease.settle(exchange);
            if !was_ended {
                return answer;
            }
        }
    }
}

impl Drop for TokenLease {
    fn drop(&mut self) {
        // A panic may have left a request unanswered, and its answer must not go to the next one.
        if let Some(lease) = self.lease.as_mut().filter(|_| std::thread::panicking()) {
            lease.close();
        }
        if let Ok(token) = module::lock_unchecked().token(self.slot)
            && let Some(lease) = self.lease.take()
        {
            token.give_back(lease);
        }
    }
}

fn connect(caller: &Caller) -> donjon_session::Result<Session> {
    fork::postponed_during(|| caller.connect())
}

/// The store may have been made anew, or its token file replaced, since it was found. So if
/// connecting fails, this reads the file again and tries once more.
fn connect_to(slot: CK_SLOT_ID, caller: &Caller) -> donjon_session::Result<Session> {
    let start = Instant::now();
    connect(caller).or_else(|error| {
        let again = (start.elapsed() < PATIENCE).then(|| reread_token_file(slot, caller));
        connect(&*again.flatten().ok_or(error)?)
    })
}

/// Gives the caller to try in place of `failed`. A caller from a PIN is never replaced.
fn reread_token_file(slot: CK_SLOT_ID, failed: &Caller) -> Option<Arc<Caller>> {
    let found = fork::postponed_during(|| Caller::find(failed.name())).ok().map(Arc::new);
    let mut module = module::lock().ok()?;
    let token = module.token(slot).ok()?;
    (!token.has_caller_from_pin() && token.renew(found)).then(|| token.caller().ok().cloned())?
}

fn exchange(
    connection: &mut Session,
    request: KeyRequest,
    patience: Duration,
) -> Exchange<KeyAnswer> {
    connection.submit(Request::Key(request))?;
    match connection.poll(patience)?.map(|(_, answer)| answer) {
        Some(Ok(Answer::Key(answer))) => Ok(Ok(answer)),
        Some(Err(fault)) => Ok(Err(fault)),
        Some(_) => Err(Error::Input("its answer does not fit; is it a newer Donjon?".into())),
        None => Err(Error::Input(format!("it did not answer in {} s", patience.as_secs()))),
    }
}

/// For a request that changes nothing, and so can be sent again after a restart.
pub fn ask(slot: CK_SLOT_ID, request: &KeyRequest) -> Result<KeyAnswer> {
    let mut lease = TokenLease::take(slot)?;
    let mut retries = Retries::at_most(RETRIES).within(PATIENCE);
    let mut answer = lease.exchange(request);
    while retries.allow(&answer) {
        module::lock()?.token(slot)?.close_idle_connections();
        answer = lease.exchange(request);
    }
    answer.map_err(|error| {
        let (refused, missing, failed) = match request {
            KeyRequest::Sign { .. } => {
                (CKR_KEY_FUNCTION_NOT_PERMITTED, CKR_KEY_HANDLE_INVALID, CKR_DATA_INVALID)
            }
            KeyRequest::Decrypt { .. } => {
                (CKR_KEY_FUNCTION_NOT_PERMITTED, CKR_KEY_HANDLE_INVALID, CKR_ENCRYPTED_DATA_INVALID)
            }
            _ => (CKR_USER_NOT_LOGGED_IN, CKR_FUNCTION_FAILED, CKR_FUNCTION_FAILED),
        };
        FaultCodes { refused, missing, failed }.of(&lease.caller, error)
    })
}

/// A change is sent only once. It gets a new connection, because an idle one may be dead, and
/// because a slow change must not occupy a place in the pool.
pub fn change(slot: CK_SLOT_ID, request: KeyRequest) -> Result<KeyInfo> {
    let caller = module::lock()?.token(slot)?.caller()?.clone();
    let codes = FaultCodes {
        refused: CKR_ACTION_PROHIBITED,
        missing: CKR_OBJECT_HANDLE_INVALID,
        failed: CKR_ATTRIBUTE_VALUE_INVALID,
    };
    let connection = connect_to(slot, &caller);
    match connection.and_then(|mut it| exchange(&mut it, request, PATIENCE_FOR_CHANGES)?) {
        Ok(KeyAnswer::Key(Some(key))) => Ok(*key),
        Ok(_) => Err(CKR_DEVICE_ERROR),
        Err(error) => Err(codes.of(&caller, error)),
    }
}

/// Whether the store knows this caller.
pub fn check(caller: &Caller) -> Result {
    let request = KeyRequest::Describe(String::new());
    let answer = connect(caller).and_then(|mut it| exchange(&mut it, request, PATIENCE)?);
    let codes = FaultCodes {
        refused: CKR_PIN_INCORRECT,
        missing: CKR_DEVICE_ERROR,
        failed: CKR_DEVICE_ERROR,
    };
    answer.map(drop).map_err(|error| codes.of(caller, error))
}

/// What a store's faults mean for one kind of request.
struct FaultCodes {
    refused: CK_RV,
    missing: CK_RV,
    failed: CK_RV,
}

impl FaultCodes {
    fn of(&self, caller: &Caller, error: Error) -> CK_RV {
        let code = match &error {
            Error::Enclave(fault) => match fault.kind {
                FaultKind::Refused => self.refused,
                FaultKind::Missing => self.missing,
                FaultKind::Failed | FaultKind::Taken => self.failed,
                FaultKind::Limit => CKR_DEVICE_MEMORY,
                _ => CKR_DEVICE_ERROR,
            },
            _ => CKR_DEVICE_ERROR,
        };
        // Print nothing for a bad ciphertext. Anybody can send one to a server, and the code says
        // enough.
        if code != CKR_ENCRYPTED_DATA_INVALID {
            explain(format_args!("the key store `{}`: {error}", caller.name()));
        }
        code
    }
}
