//! The functions of the C library that the image stands in for.
//!
//! None of this is a guard: native code can go around it, and meets the launcher's sandbox then.
//! Each stand-in has the safety contract of the function that it replaces.

mod start;
mod system;

pub use donjon_files::{bytes, record_streams, unobserved};
use donjon_files::{fail, real, stand_in};
pub use start::terminate;
pub use system::HOST_NAME;

pub fn observe_data_folder() {
    donjon_files::observe_data_folder(crate::enclave());
}
