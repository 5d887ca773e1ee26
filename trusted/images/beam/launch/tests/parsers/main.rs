//! Properties of how flags are read and terms are written.

mod boot;
mod flags;
#[path = "../../../../../../protocol/tests/support/mod.rs"]
mod support;
mod term;
