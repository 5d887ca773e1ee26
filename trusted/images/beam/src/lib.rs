//! The `beam` image: a library that is preloaded into the stock `beam.smp`.
//!
//! It takes over before the emulator's `main`, waits for a workload, lays it out in memory, and
//! only then calls `main`, with arguments that the host never sees.

mod agent;
mod code;
mod exit;
mod image;
#[allow(unsafe_code)]
mod libc;
#[allow(unsafe_code)]
mod nif;
mod peers;
mod services;
mod support;

use donjon_core::enclave;
