//! Properties of what reads the owner's files.

mod backup;
mod env_file;
mod release;
#[path = "../../../../protocol/tests/support/mod.rs"]
mod support;
