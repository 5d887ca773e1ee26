//! What the owner, the host and the enclave say to each other. Nothing here does I/O.
//!
//! `docs/protocol.md` describes the same in prose.

#![forbid(unsafe_code)]

pub mod audit;
pub mod backup;
pub mod bundle_disk;
pub mod cluster;
pub mod container;
pub mod control;
pub mod coordinator;
pub mod crypto;
pub mod deploy;
pub mod encoding;
pub mod evidence;
pub mod exec;
pub mod fault;
pub mod grant;
pub mod hosting;
pub mod identity;
pub mod kdf;
pub mod keys;
pub mod log;
pub mod lua;
pub mod network;
pub mod platforms;
pub mod receipt;
pub mod session;
pub mod sites;
pub mod state;
pub mod text;
pub mod tls;
pub mod value;
pub mod workload;
