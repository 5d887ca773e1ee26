//! How a function of the C library is replaced.

/// The C library's own function of this name.
#[macro_export]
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
#[macro_export]
macro_rules! stand_in {
    ($(#[$doc:meta])* fn $name:ident $(| $alias:ident)* ($($argument:ident: $type:ty),*) -> $result:ty
        => |$real:ident| $body:expr) => {
        $(#[$doc])*
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            // SAFETY: the caller keeps the contract of the C function, which the body relies on.
            unsafe {
                let $real = $crate::real!($name: fn($($type),*) -> $result);
                $body
            }
        }
        $crate::stand_in!(@aliases $name, ($($argument: $type),*), $result, $($alias)*);
    };
    (@aliases $name:ident, $arguments:tt, $result:ty,) => {};
    (@aliases $name:ident, ($($argument:ident: $type:ty),*), $result:ty, $alias:ident $($more:ident)*) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $alias($($argument: $type),*) -> $result {
            // SAFETY: on this architecture both names are one function.
            unsafe { $name($($argument),*) }
        }
        $crate::stand_in!(@aliases $name, ($($argument: $type),*), $result, $($more)*);
    };
}
