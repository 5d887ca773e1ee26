//! Properties of what reads other people's bytes and text.

mod coordinator;
mod encoding;
mod lua;
mod names;
mod network;
#[path = "../support/mod.rs"]
mod support;
mod value;
mod workload;
