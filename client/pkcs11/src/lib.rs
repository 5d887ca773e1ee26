//! The PKCS#11 module: each key store that this user can see is a token. See `docs/pkcs11.md`.
//!
//! The code is in layers. Each imports only from those below it in this list:
//!
//! - [`ffi`]: the C entry points, which turn the caller's pointers into values.
//! - [`functions`]: what the entry points do.
//! - [`store`]: requests to a key store.
//! - [`state`]: all that threads share, behind one lock. That lock is never held while waiting for
//!   a store, and it is free in a forked child.
//! - [`model`]: objects, mechanisms and operations, as plain values.
//! - [`sys`]: safe wrappers around raw memory and C libraries.
//!
//! Only [`ffi`] and [`sys`] hold unsafe code.

mod ffi;
mod functions;
mod model;
mod state;
mod store;
mod sys;

/// The error is never `CKR_OK`.
type Result<T = ()> = std::result::Result<T, cryptoki_sys::CK_RV>;
