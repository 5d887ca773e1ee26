//! Properties of how flags and boot scripts are read.

mod boot;
mod flags;
#[path = "../../../../../../protocol/tests/support/mod.rs"]
mod support;
