//! The requests that take several parts of the core, and have no state of their own.
//!
//! A session has checked each request against the permission table before it comes here.

pub mod backup;
pub mod exec;
pub mod replica;
pub mod run;
pub mod status;
