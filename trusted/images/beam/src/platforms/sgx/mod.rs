//! The emulator under Gramine, where it shares one process with the core.
//!
//! The library takes over before the emulator's `main`, waits for a workload, and lays it out in
//! memory. Only then does it call `main`, with arguments that the host never sees. It also stands
//! in for the functions of the C library that Gramine lacks, or whose failure needs explaining.

mod emulator;
mod exit;
mod network;
mod refusals;
mod start;
mod system;

pub use start::terminate;
