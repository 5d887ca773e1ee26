//! What `erl`, `escript` and a release's start script would do before the emulator runs. They
//! cannot do it here, since an enclave starts no programs.

#![forbid(unsafe_code)]

mod arguments;
pub mod boot;
mod command;
pub mod flags;
mod member;
mod release;
pub mod term;

pub use arguments::Arguments;
pub use command::{AGENT, Command, OTP, Variables};
