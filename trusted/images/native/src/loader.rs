//! The C library's loader. No symbol is looked up by a name that a caller chose freely.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::transmute;

use donjon_c_values::raw;

/// What `DONJON_FUNCTION` puts before a name.
const DECLARED: &str = "donjon_function_";

pub type LibraryMain = unsafe extern "C" fn(c_int, *mut *mut c_char, *mut *mut c_char) -> c_int;

/// A function that a library has declared.
#[derive(Clone, Copy)]
pub struct EntryPoint(pub raw::Function);

/// It is never unloaded.
pub struct Library(*mut c_void);

// SAFETY: the loader's handles are for any thread.
unsafe impl Send for Library {}
// SAFETY: as above.
unsafe impl Sync for Library {}

impl Library {
    /// Fails with the loader's own message. Every symbol is bound at once, so none can turn out to
    /// be missing during a call.
    pub fn open(path: &str) -> Result<Self, String> {
        let path = CString::new(path).map_err(|error| error.to_string())?;
        // SAFETY: this runs the library's constructors, which are the owner's own code.
        let handle = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL) };
        match handle.is_null() {
            // SAFETY: after a failure, `dlerror` returns a C string for this thread.
            true => Err(unsafe { CStr::from_ptr(libc::dlerror()) }.to_string_lossy().into()),
            false => Ok(Self(handle)),
        }
    }

    fn symbol(&self, name: &CStr) -> Option<*mut c_void> {
        // SAFETY: the handle is open for good.
        Some(unsafe { libc::dlsym(self.0, name.as_ptr()) }).filter(|address| !address.is_null())
    }

    pub fn function(&self, name: &str) -> Option<EntryPoint> {
        let address = self.symbol(&CString::new([DECLARED, name].concat()).ok()?)?;
        // SAFETY: the macro gives such a name to a function of this type.
        Some(EntryPoint(unsafe { transmute::<*mut c_void, raw::Function>(address) }))
    }

    pub fn main(&self) -> Option<LibraryMain> {
        // SAFETY: each of C's forms of `main` can be called as this one.
        self.symbol(c"main")
            .map(|address| unsafe { transmute::<*mut c_void, LibraryMain>(address) })
    }

    pub fn takes_one_at_a_time(&self) -> bool {
        self.symbol(c"donjon_one_at_a_time").is_some()
    }
}

/// The start of glibc's `struct link_map`.
#[repr(C)]
struct Loaded {
    base: usize,
    name: *const c_char,
    /// Pairs of a tag and a value, up to the tag 0.
    dynamic: *const [usize; 2],
    next: *const Loaded,
}

/// Returns a function that calls the destructors of every library loaded from now on, as the loader
/// would at exit. The loader itself would also run this image's destructors, while its threads have
/// yet to report the exit.
pub fn destructors_after_now() -> impl FnOnce() + Send {
    const FINI_ARRAY: usize = 26;
    const FINI_ARRAY_SIZE: usize = 28;
    let loaded = || {
        let mut first: *const Loaded = std::ptr::null();
        // SAFETY: a null name is the program itself, and this request writes one pointer.
        unsafe {
            let program = libc::dlopen(std::ptr::null(), libc::RTLD_NOW);
            libc::dlinfo(program, libc::RTLD_DI_LINKMAP, (&raw mut first).cast());
        }
        // SAFETY: the loader's list, which changes only if the owner's code is still loading.
        unsafe { std::iter::successors(first.as_ref(), |it| it.next.as_ref()) }
    };
    let earlier = loaded().count();
    move || {
        for library in loaded().skip(earlier).collect::<Vec<_>>() {
            // SAFETY: the loader has checked the table, and nothing past its tag 0 is read.
            let entries = (0..).map(|at| unsafe { *library.dynamic.add(at) });
            let entries = entries.take_while(|it| it[0] != 0);
            let value = |tag| entries.clone().find(|it| it[0] == tag).map(|it| it[1]);
            let Some((start, size)) = value(FINI_ARRAY).zip(value(FINI_ARRAY_SIZE)) else {
                continue;
            };
            let start = (library.base + start) as *const extern "C" fn();
            // SAFETY: the table names this array, and the loader has relocated it.
            let all = unsafe { std::slice::from_raw_parts(start, size / size_of::<usize>()) };
            all.iter().rev().for_each(|destructor| destructor());
        }
    }
}
