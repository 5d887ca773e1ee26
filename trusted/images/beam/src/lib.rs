//! The `beam` image's part inside the stock `beam.smp`: a NIF through which calls enter Erlang.
//!
//! Where the platform cannot start programs, the library is preloaded and holds the core as well.
//! The code for that is in [`platforms`].

mod agent;
mod emulator;
#[allow(unsafe_code)]
mod nif;
mod peers;
mod platforms;
mod services;
