//! Requests to a key store, over connections that are made when needed and kept for the next.

use std::sync::{Arc, Condvar, PoisonError};
use std::time::{Duration, Instant};

use cryptoki_sys::*;
use donjon_protocol::fault::FaultKind;
use donjon_protocol::keys::{KeyAnswer, KeyInfo, KeyRequest};
use donjon_protocol::session::{Answer, Request};
use donjon_session::{Caller, Error, Session};

use crate::ffi::process::explain;
use crate::{Result, fork, module, token};

/// For each token in a process. More threads than this take turns.
const MAX_CONNECTIONS: usize = 8;
const PATIENCE: Duration = Duration::from_secs(30);
/// Finding an RSA key's primes can take minutes on a busy machine.
const PATIENCE_FOR_CHANGES: Duration = Duration::from_secs(600);
/// On new connections, after a kept one has proved dead.
const RETRIES: usize = 3;

type Reply = donjon_session::Result<KeyAnswer>;

static TURN: Condvar = Condvar::new();

#[derive(Default)]
pub struct Pool {
    #[expect(clippy::vec_box, reason = "a session is large, and moves in and out for each use")]
    idle: Vec<Box<Session>>,
    lent: usize,
    waiting: usize,
    /// A connection that was lent under another epoch is not taken back.
    epoch: Arc<()>,
}

impl Pool {
    pub fn reset(&mut self) {
        *self = Self::default();
        TURN.notify_all();
    }
}

/// A place in a pool, with or without a connection.
struct Lease {
    slot: CK_SLOT_ID,
    epoch: Arc<()>,
    caller: Arc<Caller>,
    connection: Option<Box<Session>>,
}

impl Lease {
    fn take(slot: CK_SLOT_ID) -> Result<Self> {
        let mut module = module::lock()?;
        loop {
            let token = module.token(slot)?;
            let (caller, pool) = (token.caller()?.clone(), &mut token.pool);
            if pool.lent < MAX_CONNECTIONS {
                pool.lent += 1;
                return Ok(Self {
                    slot,
                    epoch: pool.epoch.clone(),
                    caller,
                    connection: pool.idle.pop(),
                });
            }
            pool.waiting += 1;
            module = TURN.wait(module).unwrap_or_else(PoisonError::into_inner);
        }
    }

    /// A connection is kept only if the store answered on it.
    fn exchange(&mut self, request: &KeyRequest) -> Reply {
        let (mut connection, is_kept) = match self.connection.take() {
            Some(kept) if !kept.is_inherited() => (kept, true),
            _ => (connect_to(self.slot, &self.caller)?, false),
        };
        let reply = match exchange(&mut connection, request.clone(), PATIENCE) {
            // A grant that is replaced ends its sessions, though the new one may allow this.
            Err(Error::Enclave(_)) if is_kept => return self.exchange(request),
            reply => reply?,
        };
        if !reply.as_ref().is_err_and(Error::is_interruption) {
            self.connection = Some(connection);
        }
        reply
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut module = module::lock_unchecked();
        let pool = module.token(self.slot).map(|token| &mut token.pool);
        if let Some(pool) = pool.ok().filter(|pool| Arc::ptr_eq(&pool.epoch, &self.epoch)) {
            pool.lent -= 1;
            pool.idle.extend(self.connection.take());
            if std::mem::take(&mut pool.waiting) > 0 {
                TURN.notify_all();
            }
        }
    }
}

fn connect(caller: &Caller) -> donjon_session::Result<Box<Session>> {
    fork::shielded(|| caller.connect()).map(Box::new)
}

/// The store may have been made anew, or its token replaced, since it was found.
fn connect_to(slot: CK_SLOT_ID, caller: &Caller) -> donjon_session::Result<Box<Session>> {
    let start = Instant::now();
    connect(caller).or_else(|error| {
        let again = (start.elapsed() < PATIENCE).then(|| token::find_again(slot, caller));
        connect(&*again.flatten().ok_or(error)?)
    })
}

/// The outer error ends the connection.
fn exchange(
    connection: &mut Session,
    request: KeyRequest,
    patience: Duration,
) -> donjon_session::Result<Reply> {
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
    let (mut lease, start) = (Lease::take(slot)?, Instant::now());
    let mut answer = lease.exchange(request);
    for _ in 0..RETRIES {
        if !answer.as_ref().is_err_and(Error::is_interruption) || start.elapsed() >= PATIENCE {
            break;
        }
        // The others most likely lead to the same enclave, and each could be slow to fail.
        module::lock()?.token(slot)?.pool.idle.clear();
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
        Codes { refused, missing, failed }.of(&lease.caller, error)
    })
}

/// Sent once, on a connection of its own: a kept one may be dead, and others need the pool.
pub fn change(slot: CK_SLOT_ID, request: KeyRequest) -> Result<KeyInfo> {
    let caller = module::lock()?.token(slot)?.caller()?.clone();
    let codes = Codes {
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
    let codes =
        Codes { refused: CKR_PIN_INCORRECT, missing: CKR_DEVICE_ERROR, failed: CKR_DEVICE_ERROR };
    answer.map(drop).map_err(|error| codes.of(caller, error))
}

/// What a store's faults mean for one kind of request.
struct Codes {
    refused: CK_RV,
    missing: CK_RV,
    failed: CK_RV,
}

impl Codes {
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
        // Anybody can send a server a bad ciphertext, and the code says all there is to say.
        if code != CKR_ENCRYPTED_DATA_INVALID {
            explain(format_args!("the key store `{}`: {error}", caller.name()));
        }
        code
    }
}
