//! How an image replaces the C library's functions, and makes C streams of Rust values.
//!
//! A replacement is called a stand-in, and has the safety contract of the function that it
//! replaces. A stand-in is never a guard: native code can go around it, and then meets the
//! launcher's sandbox.

#![allow(unsafe_code)]

mod macros;
mod stream;

use std::ffi::{c_int, c_void};

#[doc(hidden)]
pub use macros::NextSymbol;
pub use stream::CookieStream;

/// Fails as a C function does: sets `errno`, and gives -1.
pub fn fail<T: From<i8>>(errno: c_int) -> T {
    // SAFETY: the C library gives the address of this thread's own `errno`.
    unsafe { *libc::__errno_location() = errno };
    T::from(-1)
}

/// # Safety
/// Unless `length` is zero, `start` points to that many bytes, which outlive the result.
pub unsafe fn bytes<'a>(start: *const c_void, length: usize) -> &'a [u8] {
    // SAFETY: `length` is not zero in that branch, so the caller vouches for the bytes.
    if length == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start.cast(), length) } }
}
