//! Safe wrappers around raw memory and C libraries.

#![allow(unsafe_code)]

pub mod buffer;
pub mod libcrypto;
pub mod stderr;
