//! What `erl`, `escript` and a release's start script would do before the emulator runs. Under
//! Gramine they cannot do it themselves, since no program can be started.

#![forbid(unsafe_code)]

mod arguments;
pub mod boot;
mod command;
pub mod flags;
pub mod inetrc;
mod member;
mod refusals;
mod release;
mod unsupported;

pub use arguments::Arguments;
pub use command::{AGENT, Command, Launch, OTP, Variables};
pub use refusals::Refusals;
