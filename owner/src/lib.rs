//! What an enclave's owner does: pack it, have it launched, deploy to it, upgrade it and restore it.
//!
//! Every operation takes an [`Owner`], which holds the home folder and the key, and reaches the user
//! through a [`Console`]. The `donjon` command is one such program.
//!
//! An error is a message for the user, with its causes. A program that must tell errors apart
//! downcasts them to [`UsageError`] or [`donjon_session::Error`].

#![forbid(unsafe_code)]
#![deny(clippy::print_stderr, clippy::print_stdout)]

pub mod access;
mod bundle_files;
mod console;
pub mod deploy;
pub mod doctor;
mod join_target;
mod last_log;
pub mod lifecycle;
mod loading;
pub mod membership;
mod next_bundle;
pub mod options;
mod owner;
pub mod packing;
pub mod place;
mod platforms;
mod records;
pub mod run;
mod sites;
pub mod status;

pub use console::Console;
pub use owner::Owner;
pub use platforms::GUEST_ROOT_VARIABLE;

/// Options that contradict each other, or that mean nothing for this enclave.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct UsageError(pub String);
