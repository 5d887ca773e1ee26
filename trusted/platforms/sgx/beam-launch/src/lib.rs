//! What `erl`, `escript` and a release's start script would do before the emulator runs. Under
//! Gramine they cannot do it themselves, since no program can be started.

#![forbid(unsafe_code)]

mod command;
pub mod flags;
pub mod inetrc;
mod refusals;
mod release;
mod unsupported;

pub use command::{CommandBuilder, EmulatorCommand, Variables};
pub use refusals::RefusalCounts;
