//! The library, its slots and tokens, sessions and logins.

use std::ffi::c_void;

use cryptoki_sys::*;

use super::memory::{OutPointer, slice};
use crate::functions::{discovery, info, login};
use crate::model::mechanism;
use crate::state::module;
use crate::sys::buffer::Buffer;

entry_points! {
    fn C_Initialize(arguments: *mut c_void) {
        // SAFETY: PKCS#11's contract.
        if let Some(given) = unsafe { arguments.cast::<CK_C_INITIALIZE_ARGS>().as_ref() } {
            let callbacks = [
                given.CreateMutex.is_some(),
                given.DestroyMutex.is_some(),
                given.LockMutex.is_some(),
                given.UnlockMutex.is_some(),
            ];
            if !given.pReserved.is_null() || callbacks.contains(&!callbacks[0]) {
                return Err(CKR_ARGUMENTS_BAD);
            }
            if callbacks[0] && given.flags & CKF_OS_LOCKING_OK == 0 {
                return Err(CKR_CANT_LOCK);
            }
        }
        module::lock_unchecked().initialize()?;
        discovery::discover()
    }

    fn C_Finalize(reserved: *mut c_void) {
        let mut module = module::lock()?;
        reserved.is_null().then(|| module.finalize()).ok_or(CKR_ARGUMENTS_BAD)
    }

    fn C_GetInfo(place: *mut CK_INFO) {
        drop(module::lock()?);
        // SAFETY: PKCS#11's contract.
        unsafe { OutPointer::new(place) }?.put(info::library())
    }

    fn C_GetSlotList(_with_token: CK_BBOOL, slots: *mut CK_SLOT_ID, count: *mut CK_ULONG) {
        drop(module::lock()?);
        // SAFETY: PKCS#11's contract.
        let output = unsafe { Buffer::new(slots, count) }?;
        // The list may change only when its length is asked for.
        if output.is_query() {
            discovery::discover()?;
        }
        let slots: Vec<_> = (0..).take(module::lock()?.tokens.len()).collect();
        output.fill(&slots)
    }

    fn C_GetSlotInfo(slot: CK_SLOT_ID, place: *mut CK_SLOT_INFO) {
        let info = info::slot(module::lock()?.token(slot)?);
        // SAFETY: PKCS#11's contract.
        unsafe { OutPointer::new(place) }?.put(info)
    }

    fn C_GetTokenInfo(slot: CK_SLOT_ID, place: *mut CK_TOKEN_INFO) {
        let info = info::token(&mut *module::lock()?, slot)?;
        // SAFETY: PKCS#11's contract.
        unsafe { OutPointer::new(place) }?.put(info)
    }

    fn C_GetMechanismList(slot: CK_SLOT_ID, list: *mut CK_MECHANISM_TYPE, count: *mut CK_ULONG) {
        let mechanisms = mechanism::list(module::lock()?.token(slot)?.token_kind);
        // SAFETY: PKCS#11's contract.
        unsafe { Buffer::new(list, count) }?.fill(&mechanisms)
    }

    fn C_GetMechanismInfo(slot: CK_SLOT_ID, kind: CK_MECHANISM_TYPE, place: *mut CK_MECHANISM_INFO) {
        let info = mechanism::info(module::lock()?.token(slot)?.token_kind, kind)?;
        // SAFETY: PKCS#11's contract.
        unsafe { OutPointer::new(place) }?.put(info)
    }

    fn C_OpenSession(
        slot: CK_SLOT_ID,
        flags: CK_FLAGS,
        _application: *mut c_void,
        _notify: CK_NOTIFY,
        place: *mut CK_SESSION_HANDLE,
    ) {
        let mut module = module::lock()?;
        // SAFETY: PKCS#11's contract.
        unsafe { OutPointer::new(place) }?.put(module.open_session(slot, flags)?)
    }

    fn C_CloseSession(session: CK_SESSION_HANDLE) {
        module::lock()?.close_session(session)
    }

    fn C_CloseAllSessions(slot: CK_SLOT_ID) {
        let mut module = module::lock()?;
        module.token(slot)?;
        module.close_sessions(|_, session| session.slot == slot);
        Ok(())
    }

    fn C_GetSessionInfo(session: CK_SESSION_HANDLE, place: *mut CK_SESSION_INFO) {
        let info = info::session(&mut *module::lock()?, session)?;
        // SAFETY: PKCS#11's contract.
        unsafe { OutPointer::new(place) }?.put(info)
    }

    fn C_Login(session: CK_SESSION_HANDLE, user: CK_USER_TYPE, pin: *mut u8, length: CK_ULONG) {
        // SAFETY: PKCS#11's contract.
        login::log_in(session, user, unsafe { slice(pin, length) }?)
    }

    fn C_Logout(session: CK_SESSION_HANDLE) {
        let mut module = module::lock()?;
        let token = module.token_of(session)?;
        token.is_logged_in().then(|| token.log_out()).ok_or(CKR_USER_NOT_LOGGED_IN)
    }
}
