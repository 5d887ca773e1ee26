//! Modules for a native enclave, in Rust. Build the crate as a `cdylib`, and deploy that.
//!
//! ```
//! use donjon_module::{Call, Result, Value};
//!
//! fn add<'a>(call: &Call<'a>) -> Result<Value<'a>> {
//!     match call.arguments()[..] {
//!         [Value::Int(a), Value::Int(b)] => Ok(a.checked_add(b).ok_or("too large")?.into()),
//!         _ => Err("add takes two integers".into()),
//!     }
//! }
//!
//! donjon_module::functions!(add);
//! ```

#![allow(unsafe_code)]

#[doc(hidden)]
pub mod raw;
mod value;

use std::ffi::c_int;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};

pub use value::Value;

/// The caller gets the text of the error.
pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Declares the functions that can be called. An error or a panic in one fails that call.
#[macro_export]
macro_rules! functions {
    ($($name:ident),+ $(,)?) => {$(
        const _: () = {
            #[unsafe(export_name = concat!("donjon_function_", stringify!($name)))]
            unsafe extern "C" fn donjon_entry(call: *mut $crate::raw::Call) -> ::std::ffi::c_int {
                // SAFETY: only the enclave calls this.
                unsafe { $crate::enter(call, $name) }
            }
        };
    )+};
}

/// The enclave could not use its sealed storage. Pass this on, and the caller is told why.
#[derive(Debug)]
pub struct StorageError;

impl std::fmt::Display for StorageError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the sealed storage failed")
    }
}

impl std::error::Error for StorageError {}

/// One call, which lasts for `'a`.
pub struct Call<'a> {
    raw: *mut raw::Call,
    services: &'static raw::Services,
    lasts: PhantomData<&'a ()>,
}

impl<'a> Call<'a> {
    pub fn arguments(&self) -> Vec<Value<'a>> {
        // SAFETY: the enclave keeps the call and its arguments until the function returns.
        unsafe {
            let arguments = raw::slice((*self.raw).arguments, (*self.raw).count);
            arguments.iter().map(|argument| Value::from_raw(argument)).collect()
        }
    }

    /// Adds a line to what `donjon logs` shows.
    pub fn log(&self, line: &str) {
        // SAFETY: the call is live, and the text is as long as is said.
        unsafe { (self.services.log)(self.raw, line.as_ptr(), line.len()) }
    }

    /// From sealed storage. A key that is not there gives null.
    pub fn get(&self, key: &str) -> std::result::Result<Value<'a>, StorageError> {
        let mut value = raw::Value::NULL;
        // SAFETY: as in `log`. The enclave keeps what it gives until the function returns.
        unsafe {
            stored((self.services.get)(self.raw, key.as_ptr(), key.len(), &mut value))?;
            Ok(Value::from_raw(&value))
        }
    }

    /// Returns once the value is on the host's disk.
    pub fn put(&self, key: &str, value: &Value) -> std::result::Result<(), StorageError> {
        let mut arrays = Vec::new();
        let value = value.to_raw(&mut arrays);
        // SAFETY: as in `log`. The value is copied while `arrays` lives.
        stored(unsafe { (self.services.put)(self.raw, key.as_ptr(), key.len(), &value) })
    }

    pub fn delete(&self, key: &str) -> std::result::Result<(), StorageError> {
        // SAFETY: as in `log`.
        stored(unsafe { (self.services.remove)(self.raw, key.as_ptr(), key.len()) })
    }
}

fn stored(status: c_int) -> std::result::Result<(), StorageError> {
    if status == 0 { Ok(()) } else { Err(StorageError) }
}

/// # Safety
/// `call` is what the enclave passed to the function that is running.
#[doc(hidden)]
pub unsafe fn enter(
    call: *mut raw::Call,
    function: for<'a> fn(&Call<'a>) -> Result<Value<'a>>,
) -> c_int {
    // SAFETY: by the contract above.
    let services = unsafe { (*call).services };
    let safe = Call { raw: call, services, lasts: PhantomData };
    let message = match catch_unwind(AssertUnwindSafe(|| function(&safe))) {
        Ok(Ok(value)) => {
            let mut arrays = Vec::new();
            // SAFETY: the value is copied while it and `arrays` live.
            return unsafe { (services.give)(call, &value.to_raw(&mut arrays)) };
        }
        Ok(Err(error)) if error.is::<StorageError>() => return -1,
        Ok(Err(error)) => error.to_string(),
        Err(_) => "the function panicked; `donjon logs` shows where".into(),
    };
    // SAFETY: the text is as long as is said.
    unsafe { (services.fail)(call, message.as_ptr(), message.len()) };
    -1
}
