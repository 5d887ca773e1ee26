//! The `beam` image's part inside the stock `beam.smp`: a NIF through which calls enter Erlang.
//!
//! Where the platform cannot start programs, the library is preloaded and holds the core as well.
//! It then takes over before the emulator's `main`, waits for a workload, lays it out in memory,
//! and only then calls `main`, with arguments that the host never sees.

mod agent;
mod emulator;
mod exit;
#[allow(unsafe_code)]
mod libc;
#[allow(unsafe_code)]
mod nif;
mod peers;
mod services;
mod support;

use donjon_core::enclave;
