//! The calls into aws-lc that aws-lc-rs does not wrap. Policy is in [`crate::key`].
//!
//! `None` means that the library refused. The library wipes whatever it frees.

#![allow(unsafe_code)]

mod operations;
mod pair;

use std::ffi::c_int;
use std::mem::MaybeUninit;

use aws_lc_sys as sys;
pub use pair::Pair;

/// An object of the library's that is not null, with the function that frees it.
struct LcObject<T>(*mut T, unsafe extern "C" fn(*mut T));

impl<T> LcObject<T> {
    /// # Safety
    ///
    /// `object` is null, or is the caller's to free with `free`.
    unsafe fn new(object: *mut T, free: unsafe extern "C" fn(*mut T)) -> Option<Self> {
        (!object.is_null()).then(|| Self(object, free))
    }
}

impl<T> Drop for LcObject<T> {
    fn drop(&mut self) {
        // SAFETY: the caller of `new` promised that this function frees this object.
        unsafe { self.1(self.0) }
    }
}

fn succeeded(status: c_int) -> Option<()> {
    (status == 1).then_some(())
}

/// Empties this thread's queue of errors, which would tell one kind of bad padding from another.
pub fn forget_errors() {
    // SAFETY: it has no preconditions.
    unsafe { sys::ERR_clear_error() }
}

/// What `write` adds to a builder, in a vector that has never been moved or grown.
fn built(write: impl FnOnce(*mut sys::CBB) -> c_int) -> Option<Vec<u8>> {
    let mut builder = MaybeUninit::uninit();
    let builder = builder.as_mut_ptr();
    // SAFETY: the builder stays in place from `CBB_init` to `CBB_cleanup`, and its bytes are
    // copied between a flush and the clean-up.
    unsafe {
        succeeded(sys::CBB_init(builder, 128))?;
        let done = write(builder) == 1 && sys::CBB_flush(builder) == 1;
        let bytes = || std::slice::from_raw_parts(sys::CBB_data(builder), sys::CBB_len(builder));
        let copy = done.then(|| bytes().to_vec());
        sys::CBB_cleanup(builder);
        copy
    }
}
