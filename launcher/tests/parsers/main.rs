//! Properties of what a launcher reads and decides.

mod dns;
mod protection;
#[path = "../../../protocol/tests/support/mod.rs"]
mod support;
