//! All that the caller's threads share.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use cryptoki_sys::*;

use super::token::CryptokiToken;
use crate::Result;
use crate::model::objects::{KeyObject, ObjectTable};
use crate::model::operation::Operations;

/// The standard library's mutex is used because it keeps no state outside itself, which a fork
/// could leave inconsistent.
static MODULE: Mutex<ModuleState> = Mutex::new(ModuleState {
    phase: Initialization::Closed,
    is_child: false,
    tokens: Vec::new(),
    sessions: BTreeMap::new(),
    last_session: 0,
    objects: ObjectTable::new(),
});

pub struct ModuleState {
    phase: Initialization,
    is_child: bool,
    /// By slot. A token keeps its slot until `C_Finalize`.
    pub tokens: Vec<CryptokiToken>,
    sessions: BTreeMap<CK_SESSION_HANDLE, CryptokiSession>,
    last_session: CK_SESSION_HANDLE,
    pub objects: ObjectTable,
}

#[derive(Clone, Copy, PartialEq)]
enum Initialization {
    Closed,
    Open,
    /// Open, in a child that may still call `C_Initialize`.
    Inherited,
}

pub struct CryptokiSession {
    pub slot: CK_SLOT_ID,
    pub writable: bool,
    /// The results of a search that have not yet been returned.
    pub found: Option<std::vec::IntoIter<CK_OBJECT_HANDLE>>,
    pub operations: Operations,
}

pub fn lock_unchecked() -> MutexGuard<'static, ModuleState> {
    MODULE.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn lock() -> Result<MutexGuard<'static, ModuleState>> {
    Some(lock_unchecked())
        .filter(|it| it.phase != Initialization::Closed)
        .ok_or(CKR_CRYPTOKI_NOT_INITIALIZED)
}

impl ModuleState {
    /// In a forked child this keeps the tokens and objects, because the child may be unable to find
    /// them again.
    pub fn initialize(&mut self) -> Result {
        if std::mem::replace(&mut self.phase, Initialization::Open) == Initialization::Open {
            return Err(CKR_CRYPTOKI_ALREADY_INITIALIZED);
        }
        self.tokens.iter_mut().for_each(CryptokiToken::allow_new_login);
        Ok(())
    }

    pub fn finalize(&mut self) {
        self.phase = Initialization::Closed;
        self.close_sessions(|_, _| true);
        self.tokens.iter_mut().for_each(CryptokiToken::reset_pool);
        if !self.is_child {
            self.tokens.clear();
            self.objects.clear();
        }
    }

    pub fn enter_child(&mut self) {
        if self.phase == Initialization::Open {
            (self.phase, self.is_child) = (Initialization::Inherited, true);
        }
        self.tokens.iter_mut().for_each(CryptokiToken::enter_child);
    }

    pub fn token(&mut self, slot: CK_SLOT_ID) -> Result<&mut CryptokiToken> {
        self.tokens.get_mut(slot as usize).ok_or(CKR_SLOT_ID_INVALID)
    }

    pub fn session(&mut self, handle: CK_SESSION_HANDLE) -> Result<&mut CryptokiSession> {
        self.sessions.get_mut(&handle).ok_or(CKR_SESSION_HANDLE_INVALID)
    }

    pub fn token_of(&mut self, session: CK_SESSION_HANDLE) -> Result<&mut CryptokiToken> {
        let slot = self.session(session)?.slot;
        self.token(slot)
    }

    pub fn sessions_in(&self, slot: CK_SLOT_ID) -> impl Iterator<Item = &CryptokiSession> {
        self.sessions.values().filter(move |session| session.slot == slot)
    }

    /// Does not contact the store, because OpenSSL's engine waits for ever if this fails.
    pub fn open_session(&mut self, slot: CK_SLOT_ID, flags: CK_FLAGS) -> Result<CK_SESSION_HANDLE> {
        self.token(slot)?;
        if flags & CKF_SERIAL_SESSION == 0 {
            return Err(CKR_SESSION_PARALLEL_NOT_SUPPORTED);
        }
        let writable = flags & CKF_RW_SESSION != 0;
        let session =
            CryptokiSession { slot, writable, found: None, operations: Operations::default() };
        self.last_session += 1;
        self.sessions.insert(self.last_session, session);
        Ok(self.last_session)
    }

    pub fn close_session(&mut self, handle: CK_SESSION_HANDLE) -> Result {
        self.session(handle)?;
        self.close_sessions(|other, _| other == handle);
        Ok(())
    }

    /// Closing a token's last session logs the token out.
    pub fn close_sessions(&mut self, chosen: impl Fn(CK_SESSION_HANDLE, &CryptokiSession) -> bool) {
        self.sessions.retain(|handle, session| !chosen(*handle, session));
        self.objects.drop_orphans(|session| self.sessions.contains_key(&session));
        for (slot, token) in (0..).zip(&mut self.tokens) {
            if !self.sessions.values().any(|session| session.slot == slot) {
                token.log_out();
            }
        }
    }

    pub fn object(
        &mut self,
        session: CK_SESSION_HANDLE,
        handle: CK_OBJECT_HANDLE,
    ) -> Result<KeyObject> {
        let slot = self.session(session)?.slot;
        self.objects.get(slot, handle).ok_or(CKR_OBJECT_HANDLE_INVALID)
    }
}
