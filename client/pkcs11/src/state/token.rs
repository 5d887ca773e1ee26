//! A token: one kind of keys in one key store, and who the caller is to that store.

use std::sync::{Arc, Condvar};

use cryptoki_sys::*;
use donjon_protocol::identity::Name;
use donjon_session::Caller;
use donjon_session::pool::{PoolRules, SessionLease, SessionPool};

use crate::Result;
use crate::model::mechanism::TokenKind;

/// For each token in a process. Further threads wait for a connection to become free. There is no
/// probe, because a request that is sent on a dead connection is repeated on a new one.
const POOL_RULES: PoolRules =
    PoolRules { max_sessions: 8, checks_for_fork: true, probe_limit: None };

/// Signalled when some token's pool may have a free place. Threads wait with the module's lock.
pub static PLACE_FREED: Condvar = Condvar::new();

pub struct CryptokiToken {
    pub name: Name,
    pub token_kind: TokenKind,
    /// The caller that a token file describes. If there is one, no login is needed.
    from_file: Option<Arc<Caller>>,
    /// The caller that the PIN describes. It takes precedence over `from_file`.
    from_pin: Option<Arc<Caller>>,
    logged_in: bool,
    pool: SessionPool,
    /// Whether a thread waits for a place in `pool`. If none does, freeing one needs no system call.
    has_waiters: bool,
}

impl CryptokiToken {
    pub fn new(name: Name, token_kind: TokenKind, from_file: Option<Arc<Caller>>) -> Self {
        let pool = SessionPool::new(POOL_RULES);
        Self {
            name,
            token_kind,
            from_file,
            from_pin: None,
            logged_in: false,
            pool,
            has_waiters: false,
        }
    }

    pub fn caller(&self) -> Result<&Arc<Caller>> {
        self.from_pin.as_ref().or(self.from_file.as_ref()).ok_or(CKR_USER_NOT_LOGGED_IN)
    }

    pub fn needs_login(&self) -> bool {
        self.from_file.is_none()
    }

    pub fn is_logged_in(&self) -> bool {
        self.logged_in
    }

    pub fn allow_new_login(&mut self) {
        self.logged_in = false;
    }

    pub fn log_in(&mut self, from_pin: Option<Caller>) {
        self.logged_in = true;
        if let Some(caller) = from_pin {
            self.from_pin = Some(Arc::new(caller));
            self.reset_pool();
        }
    }

    pub fn has_caller_from_pin(&self) -> bool {
        self.from_pin.is_some()
    }

    /// Adopts the caller from a token file that was read again, and says whether it did. It refuses
    /// one for another owner's store of the same name.
    pub fn renew(&mut self, from_file: Option<Arc<Caller>>) -> bool {
        let is_same =
            |new: &Arc<Caller>| self.from_file.as_ref().is_none_or(|old| old.has_owner_of(new));
        from_file.filter(is_same).map(|new| self.from_file = Some(new)).is_some()
    }

    pub fn enter_child(&mut self) {
        self.reset_pool();
        // A `Caller` may own a descriptor. A daemon closes those that it inherits and reuses their
        // numbers, so the child must never drop an inherited `Caller`.
        std::mem::forget((self.from_file.clone(), self.from_pin.clone()));
    }

    pub fn log_out(&mut self) {
        self.logged_in = false;
        if self.from_pin.take().is_some() {
            self.reset_pool();
        }
    }

    /// After `None`, wait on [`PLACE_FREED`] and ask again.
    pub fn lease(&mut self) -> Option<SessionLease> {
        let lease = self.pool.lease();
        self.has_waiters |= lease.is_none();
        lease
    }

    pub fn give_back(&mut self, lease: SessionLease) {
        self.pool.give_back(lease);
        if std::mem::take(&mut self.has_waiters) {
            PLACE_FREED.notify_all();
        }
    }

    pub fn close_idle_connections(&mut self) {
        self.pool.close_idle();
    }

    /// Closes the idle connections now, and those that are in use when their requests end.
    pub fn reset_pool(&mut self) {
        self.pool.reset();
        self.has_waiters = false;
        PLACE_FREED.notify_all();
    }
}
