//! Properties of what a host reads and decides.

mod bundle;
mod script;
#[path = "../../../protocol/tests/support/mod.rs"]
mod support;
mod users;
