//! Properties of what reads the user's files and arguments.

mod document;
mod json;
#[path = "../../../../protocol/tests/support/mod.rs"]
mod support;
mod token;
