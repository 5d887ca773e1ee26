//! The functions of the C library that the image stands in for.
//!
//! None of this is a guard: native code can go around it, and meets the launcher's sandbox then.
//! Each stand-in has the safety contract of the function that it replaces.

/// The C library's own function of this name.
macro_rules! real {
    ($name:ident: fn($($parameter:ty),*) -> $result:ty) => {{
        use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
        static ADDRESS: AtomicPtr<std::ffi::c_void> = AtomicPtr::new(std::ptr::null_mut());
        if ADDRESS.load(Relaxed).is_null() {
            let name = concat!(stringify!($name), "\0");
            ADDRESS.store(::libc::dlsym(::libc::RTLD_NEXT, name.as_ptr().cast()), Relaxed);
        }
        type Function = unsafe extern "C" fn($($parameter),*) -> $result;
        std::mem::transmute::<*mut std::ffi::c_void, Function>(ADDRESS.load(Relaxed))
    }};
}

/// Exports a function under each of the names. The body calls the library's own by the name in bars.
macro_rules! stand_in {
    ($(#[$doc:meta])* fn $name:ident $(| $alias:ident)* ($($argument:ident: $type:ty),*) -> $result:ty
        => |$real:ident| $body:expr) => {
        $(#[$doc])*
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            // SAFETY: the caller keeps the contract of the C function, which the body relies on.
            unsafe {
                let $real = real!($name: fn($($type),*) -> $result);
                $body
            }
        }
        stand_in!(@aliases $name, ($($argument: $type),*), $result, $($alias)*);
    };
    (@aliases $name:ident, $arguments:tt, $result:ty,) => {};
    (@aliases $name:ident, ($($argument:ident: $type:ty),*), $result:ty, $alias:ident $($more:ident)*) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $alias($($argument: $type),*) -> $result {
            // SAFETY: on this architecture both names are one function.
            unsafe { $name($($argument),*) }
        }
        stand_in!(@aliases $name, ($($argument: $type),*), $result, $($more)*);
    };
}

mod files;
mod observer;
mod start;
mod system;

use std::ffi::{c_int, c_void};

pub use observer::{observe_data_folder, record_streams, unobserved};
pub use start::terminate;
pub use system::HOST_NAME;

/// Fails as a C function does.
fn fail<T: From<i8>>(errno: c_int) -> T {
    // SAFETY: the location is this thread's own.
    unsafe { *libc::__errno_location() = errno };
    T::from(-1)
}

/// # Safety
/// Unless `length` is zero, `start` points to that many bytes, which outlive the result.
pub unsafe fn bytes<'a>(start: *const c_void, length: usize) -> &'a [u8] {
    // SAFETY: by the contract above.
    if length == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start.cast(), length) } }
}
