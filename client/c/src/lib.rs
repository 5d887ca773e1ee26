//! libdonjon: `include/donjon.h` over [`donjon_client::Client`].
//!
//! The safety contract of every function is the header's: each pointer is null, or points to what
//! its type and length say.

#![allow(unsafe_code)]

mod boundary;
mod calls;
mod keys;
