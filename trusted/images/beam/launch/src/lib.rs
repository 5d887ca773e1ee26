//! What every platform changes in an emulator's arguments and boot script.

#![forbid(unsafe_code)]

mod arguments;
pub mod boot;
pub mod member;

pub use arguments::{DEFAULT_HOSTS, EmulatorArguments};

/// Where the runtime's OTP applications lie, if it has any.
pub const OTP: &str = "/otp";
/// Where the image's own modules lie.
pub const AGENT: &str = "/work/agent";
