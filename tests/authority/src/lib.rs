//! Stands in for Intel and AMD in tests: evidence in the real formats, matching collateral, and
//! the services that hand it out.
//!
//! Each authority makes a new root, which a verifier trusts only if its policy holds that
//! authority's `policy_line()`. Clones share the root. Collateral is valid from yesterday for
//! thirty days.

#![forbid(unsafe_code)]

mod amd;
mod intel;
mod pki;
pub mod samples;
mod server;
pub mod table;

pub use amd::Amd;
pub use intel::Intel;
pub use server::{Reply, Server};
