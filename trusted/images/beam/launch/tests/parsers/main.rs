//! Properties of how flags are read and terms are written.

mod flags;
#[path = "../../../../../../protocol/tests/support/mod.rs"]
mod support;
mod term;
