//! Information about the library, its slots, its tokens and their sessions.

use cryptoki_sys::*;
use donjon_protocol::keys::Hash;

use crate::Result;
use crate::model::mechanism::TokenKind;
use crate::state::module::ModuleState;
use crate::state::token::CryptokiToken;

pub const CRYPTOKI: CK_VERSION = CK_VERSION { major: 2, minor: 40 };
const MANUFACTURER: &str = "Donjon";
const LABEL_SIZE: usize = 32;
/// A dot needs no escape in a URI.
const EDWARDS_SUFFIX: &str = ".ed25519";
/// A token's text, with room for a comment above it.
const MAX_PIN: CK_ULONG = 1024;

fn version() -> CK_VERSION {
    let number = |text: &str| text.parse().unwrap_or(u8::MAX);
    CK_VERSION {
        major: number(env!("CARGO_PKG_VERSION_MAJOR")),
        minor: number(env!("CARGO_PKG_VERSION_MINOR")),
    }
}

fn padded<const SIZE: usize>(text: &str) -> [u8; SIZE] {
    std::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(b' '))
}

impl CryptokiToken {
    fn suffix(&self) -> &'static str {
        if self.token_kind == TokenKind::Edwards { EDWARDS_SUFFIX } else { "" }
    }
}

pub fn library() -> CK_INFO {
    CK_INFO {
        cryptokiVersion: CRYPTOKI,
        manufacturerID: padded(MANUFACTURER),
        flags: 0,
        libraryDescription: padded("Donjon key stores"),
        libraryVersion: version(),
    }
}

pub fn slot(token: &CryptokiToken) -> CK_SLOT_INFO {
    CK_SLOT_INFO {
        slotDescription: padded(&format!("{}{}", token.name, token.suffix())),
        manufacturerID: padded(MANUFACTURER),
        flags: CKF_TOKEN_PRESENT,
        hardwareVersion: CK_VERSION::default(),
        firmwareVersion: version(),
    }
}

pub fn token(module: &mut ModuleState, slot: CK_SLOT_ID) -> Result<CK_TOKEN_INFO> {
    let sessions = module.sessions_in(slot).count();
    let writable = module.sessions_in(slot).filter(|session| session.writable).count();
    let token = module.token(slot)?;
    let (name, suffix) = (token.name.as_str(), token.suffix());
    let room = LABEL_SIZE - suffix.len();
    // The serial number tells apart stores whose names are cut to the same label.
    let serial = hex::encode(Hash::Sha256.of([name, suffix].concat().as_bytes()));
    let login = if token.needs_login() { CKF_LOGIN_REQUIRED } else { 0 };
    Ok(CK_TOKEN_INFO {
        label: padded(&format!("{name:.room$}{suffix}")),
        manufacturerID: padded(MANUFACTURER),
        model: padded("keys"),
        serialNumber: padded(&serial),
        flags: CKF_TOKEN_INITIALIZED | CKF_USER_PIN_INITIALIZED | CKF_RNG | login,
        ulMaxSessionCount: CK_EFFECTIVELY_INFINITE,
        ulSessionCount: sessions as CK_ULONG,
        ulMaxRwSessionCount: CK_EFFECTIVELY_INFINITE,
        ulRwSessionCount: writable as CK_ULONG,
        ulMaxPinLen: MAX_PIN,
        ulMinPinLen: 0,
        ulTotalPublicMemory: CK_UNAVAILABLE_INFORMATION,
        ulFreePublicMemory: CK_UNAVAILABLE_INFORMATION,
        ulTotalPrivateMemory: CK_UNAVAILABLE_INFORMATION,
        ulFreePrivateMemory: CK_UNAVAILABLE_INFORMATION,
        hardwareVersion: CK_VERSION::default(),
        firmwareVersion: version(),
        utcTime: padded(""),
    })
}

pub fn session(module: &mut ModuleState, handle: CK_SESSION_HANDLE) -> Result<CK_SESSION_INFO> {
    let is_user = module.token_of(handle)?.is_logged_in();
    let session = module.session(handle)?;
    let (state, flags) = match (session.writable, is_user) {
        (false, false) => (CKS_RO_PUBLIC_SESSION, 0),
        (false, true) => (CKS_RO_USER_FUNCTIONS, 0),
        (true, false) => (CKS_RW_PUBLIC_SESSION, CKF_RW_SESSION),
        (true, true) => (CKS_RW_USER_FUNCTIONS, CKF_RW_SESSION),
    };
    let flags = flags | CKF_SERIAL_SESSION;
    Ok(CK_SESSION_INFO { slotID: session.slot, state, flags, ulDeviceError: 0 })
}
