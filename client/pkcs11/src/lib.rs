//! The PKCS#11 module: each key store that this user can see is a token. See `docs/pkcs11.md`.
//!
//! [`ffi`] holds all that is unsafe. [`module`] holds all that is shared, behind one lock that is
//! never held while waiting for a store, and that [`fork`] carries across a fork.

mod attributes;
mod create;
mod ffi;
mod fork;
mod info;
mod mechanism;
mod module;
mod objects;
mod operation;
mod restrictions;
mod search;
mod store;
mod template;
mod token;

/// The error is never `CKR_OK`.
type Result<T = ()> = std::result::Result<T, cryptoki_sys::CK_RV>;
