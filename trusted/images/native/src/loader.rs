//! The C library's loader. No symbol is looked up by a name that a caller chose freely.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::transmute;

use donjon_c_values::raw;

/// What `DONJON_FUNCTION` puts before a name.
const DECLARED: &str = "donjon_function_";

pub type Main = unsafe extern "C" fn(c_int, *mut *mut c_char, *mut *mut c_char) -> c_int;

/// A function that a library has declared.
#[derive(Clone, Copy)]
pub struct Entry(pub raw::Function);

/// It is never unloaded.
pub struct Library(*mut c_void);

// SAFETY: the loader's handles are for any thread.
unsafe impl Send for Library {}
// SAFETY: as above.
unsafe impl Sync for Library {}

impl Library {
    /// Fails with the loader's own words. Every symbol is bound now, so none is missed in a call.
    pub fn open(path: &str) -> Result<Self, String> {
        let path = CString::new(path).map_err(|error| error.to_string())?;
        // SAFETY: the library is the owner's own code. After a failure `dlerror` has a C string
        // for this thread.
        unsafe {
            match libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL) {
                handle if handle.is_null() => {
                    Err(CStr::from_ptr(libc::dlerror()).to_string_lossy().into())
                }
                handle => Ok(Self(handle)),
            }
        }
    }

    fn symbol(&self, name: &CStr) -> Option<*mut c_void> {
        // SAFETY: the handle is open for good.
        Some(unsafe { libc::dlsym(self.0, name.as_ptr()) }).filter(|address| !address.is_null())
    }

    pub fn function(&self, name: &str) -> Option<Entry> {
        let address = self.symbol(&CString::new([DECLARED, name].concat()).ok()?)?;
        // SAFETY: the macro gives such a name to a function of this type.
        Some(Entry(unsafe { transmute::<*mut c_void, raw::Function>(address) }))
    }

    pub fn main(&self) -> Option<Main> {
        // SAFETY: each of C's forms of `main` can be called as this one.
        self.symbol(c"main").map(|address| unsafe { transmute::<*mut c_void, Main>(address) })
    }

    pub fn takes_one_at_a_time(&self) -> bool {
        self.symbol(c"donjon_one_at_a_time").is_some()
    }
}
