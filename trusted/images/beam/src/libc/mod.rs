//! The functions of the C library that the image stands in for.
//!
//! None of this is a guard: native code can go around it, and meets the launcher's sandbox then.
//! Each stand-in has the safety contract of the function that it replaces.

mod network;
pub mod refusals;
mod start;
mod system;

use donjon_sgx_files::{bytes, fail, real, stand_in};
pub use network::expect_udp_sockets;
pub use start::terminate;
