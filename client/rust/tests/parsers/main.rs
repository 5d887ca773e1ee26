//! Properties of what reads the user's files and arguments.

mod backup;
mod document;
mod env_file;
mod json;
mod release;
#[path = "../../../../protocol/tests/support/mod.rs"]
mod support;
mod token;
