//! Evidence and policy in, verdict out. This crate does no I/O and reads no clock.
//!
//! [`verify`] first establishes that a [`Quote`] comes from genuine hardware, using the vendor's
//! [`Collateral`], and then holds what it claims against a [`Policy`].

#![forbid(unsafe_code)]

mod amd;
mod claims;
mod collateral;
mod intel;
mod policy;
mod quote;
mod refusal;
mod text;
mod validity;
mod verdict;
mod x509;

pub use amd::{AmdChip, AmdCollateral, AmdProduct};
pub use claims::{Claims, SnpClaims, SnpTcb, TdxClaims, Tee};
pub use collateral::{Collateral, CollateralError};
pub use intel::{IntelCollateral, IntelPlatform};
pub use policy::{Policy, PolicyError};
pub use quote::{Origin, Quote, QuoteError};
pub use refusal::{Check, Reason, Refusal};
pub use text::printable;
pub use verdict::{Verdict, verify};
