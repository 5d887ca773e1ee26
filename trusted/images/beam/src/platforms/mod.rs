//! What this image needs on one platform only.
//!
//! The image is one library on every platform. The `sgx` part takes effect only when Gramine's
//! manifest preloads the library, since only then do its stand-ins come before the C library.

#[allow(unsafe_code)]
mod sgx;

pub use sgx::terminate;
