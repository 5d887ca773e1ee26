//! The macros that define a stand-in, and find the function that it replaces.

use std::ffi::{CStr, c_void};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

/// The address of a function in the objects that were loaded after this one.
///
/// It is looked up on first use, without a lock, since `dlsym` may itself call a stand-in.
pub struct NextSymbol {
    name: &'static CStr,
    address: AtomicPtr<c_void>,
}

impl NextSymbol {
    /// `name` ends in a zero byte.
    pub const fn new(name: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { panic!("not a C string") };
        Self { name, address: AtomicPtr::new(ptr::null_mut()) }
    }

    #[inline]
    pub fn address(&self) -> NonNull<c_void> {
        if self.address.load(Relaxed).is_null() {
            // SAFETY: the name is a C string, and `RTLD_NEXT` is a handle that `dlsym` takes.
            let found = unsafe { libc::dlsym(libc::RTLD_NEXT, self.name.as_ptr()) };
            self.address.store(found, Relaxed);
        }
        NonNull::new(self.address.load(Relaxed)).expect("the C library has the function")
    }
}

/// The C library's own function of this name. Whoever calls it vouches for the signature.
#[macro_export]
macro_rules! real {
    ($name:ident: fn($($parameter:ty),*) -> $result:ty) => {{
        static SYMBOL: $crate::NextSymbol = $crate::NextSymbol::new(concat!(stringify!($name), "\0"));
        type Function = unsafe extern "C" fn($($parameter),*) -> $result;
        let address = SYMBOL.address();
        // SAFETY: any address but null is a valid function pointer, and calling this one is unsafe.
        unsafe { std::mem::transmute::<std::ptr::NonNull<std::ffi::c_void>, Function>(address) }
    }};
}

/// Exports a function under each of the names.
///
/// If a name in bars comes before the body, the body can call the C library's own function by that
/// name. The body is not an `unsafe` block, so it has to justify each unsafe operation itself.
#[macro_export]
macro_rules! stand_in {
    ($(#[$doc:meta])* fn $name:ident $(| $alias:ident)* ($($argument:ident: $type:ty),*) -> $result:ty
        => |$real:ident| $body:block) => {
        $crate::stand_in! {
            $(#[$doc])*
            fn $name $(| $alias)* ($($argument: $type),*) -> $result => {
                let $real = $crate::real!($name: fn($($type),*) -> $result);
                $body
            }
        }
    };
    ($(#[$doc:meta])* fn $name:ident $(| $alias:ident)* ($($argument:ident: $type:ty),*) -> $result:ty
        => $body:block) => {
        $(#[$doc])*
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $result $body
        $crate::stand_in!(@aliases $name, ($($argument: $type),*), $result, $($alias)*);
    };
    (@aliases $name:ident, $arguments:tt, $result:ty,) => {};
    (@aliases $name:ident, ($($argument:ident: $type:ty),*), $result:ty, $alias:ident $($more:ident)*) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $alias($($argument: $type),*) -> $result {
            // SAFETY: on x86-64 both names are one function of the C library, with one contract.
            unsafe { $name($($argument),*) }
        }
        $crate::stand_in!(@aliases $name, ($($argument: $type),*), $result, $($more)*);
    };
}
