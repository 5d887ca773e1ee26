//! How strings, values and errors cross between C and Rust.

use std::any::Any;
use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};

use donjon_c_values::{Lent, raw};
use donjon_client::{Client, Error, Value};
use donjon_protocol::keys::SecretBytes;

const FAILED: c_int = 1;
const MISUSED: c_int = 2;
const REFUSED: c_int = 3;
const INTERRUPTED: c_int = 4;

thread_local!(static LAST_ERROR: RefCell<CString> = RefCell::default());

/// A `donjon_client`.
pub type ClientHandle = Mutex<Client>;

pub struct ApiError {
    status: c_int,
    message: String,
}

pub type Result<T> = std::result::Result<T, ApiError>;

impl ApiError {
    pub fn misuse(message: impl ToString) -> Self {
        Self { status: MISUSED, message: message.to_string() }
    }

    pub fn other(message: impl ToString) -> Self {
        Self { status: FAILED, message: message.to_string() }
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let status = match &error {
            it if it.is_refusal() => REFUSED,
            it if it.is_interruption() => INTERRUPTED,
            _ => FAILED,
        };
        Self { status, message: error.to_string() }
    }
}

/// Gives the `donjon_status` of the work. No panic reaches C.
pub fn status(work: impl FnOnce() -> Result<()>) -> c_int {
    let panicked = |_| Err(ApiError::other("libdonjon has met a bug of its own"));
    let Err(failure) = catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(panicked) else {
        return 0;
    };
    let message = CString::new(failure.message.replace('\0', "\\0")).unwrap_or_default();
    // The thread-local is gone once the thread has begun to exit.
    let _ = LAST_ERROR.try_with(|last| last.replace(message));
    failure.status
}

#[unsafe(no_mangle)]
extern "C" fn donjon_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// A `donjon_value` that C must free, followed by what it points into.
#[repr(C)]
pub struct OwnedValue {
    view: raw::Value,
    contents: Box<dyn Any>,
}

impl From<Value> for OwnedValue {
    fn from(value: Value) -> Self {
        let lent = Lent::new(value);
        Self { view: lent.view, contents: Box::new(lent) }
    }
}

impl From<SecretBytes> for OwnedValue {
    fn from(secret: SecretBytes) -> Self {
        let view = raw::Value::view(raw::BYTES, secret.as_ptr(), secret.len());
        Self { view, contents: Box::new(secret) }
    }
}

#[unsafe(no_mangle)]
extern "C" fn donjon_free(value: Option<Box<OwnedValue>>) {
    drop(value);
}

/// A `T **` from C that receives a result. It may be null, and its old value is never read.
#[repr(transparent)]
pub struct OutParameter<T>(*mut *mut T);

impl<T> OutParameter<T> {
    pub fn is_wanted(&self) -> bool {
        !self.0.is_null()
    }

    pub fn clear(&self) {
        if self.is_wanted() {
            // SAFETY: the pointer came from C and is not null, so by the crate's contract it can be
            // written.
            unsafe { self.0.write(std::ptr::null_mut()) };
        }
    }

    pub fn give(&self, value: impl Into<T>) {
        if self.is_wanted() {
            // SAFETY: the pointer is not null, so by the crate's contract it can be written.
            unsafe { self.0.write(Box::into_raw(Box::new(value.into()))) };
        }
    }

    /// Stores the result of `work`, or null if it fails. Gives the status.
    pub fn fill<V: Into<T>>(&self, work: impl FnOnce() -> Result<V>) -> c_int {
        self.clear();
        status(|| work().map(|value| self.give(value)))
    }
}

/// A `const char *` from C.
#[repr(transparent)]
pub struct CText(*const c_char);

impl CText {
    pub fn bytes(&self) -> Option<&[u8]> {
        // SAFETY: the pointer came from C and is not null, so by the crate's contract it is a C
        // string.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) }.to_bytes())
    }

    pub fn optional(&self, what: &str) -> Result<Option<&str>> {
        let text = self.bytes().map(str::from_utf8).transpose();
        text.map_err(|_| ApiError::misuse(format!("{what} is not UTF-8")))
    }

    pub fn required(&self, what: &str) -> Result<&str> {
        self.optional(what)?.ok_or_else(|| null(what))
    }
}

/// A `const T *` from C, whose length comes beside it.
#[repr(transparent)]
pub struct CArray<T>(pub *const T);

impl<T> CArray<T> {
    /// # Safety
    /// `count` is the length that C gave with it.
    pub unsafe fn slice(&self, count: usize, what: &str) -> Result<&[T]> {
        if count > 0 && self.0.is_null() {
            return Err(null(what));
        }
        // SAFETY: the caller promises that the array has `count` items, and it is not null unless
        // it is empty.
        Ok(unsafe { raw::slice(self.0, count) })
    }
}

/// A poisoned lock is harmless: after a panic the client has no session, and opens a new one.
pub fn lock(client: Option<&ClientHandle>) -> Result<MutexGuard<'_, Client>> {
    Ok(client.ok_or_else(|| null("the client"))?.lock().unwrap_or_else(PoisonError::into_inner))
}

pub fn null(what: &str) -> ApiError {
    ApiError::misuse(format!("{what} is NULL"))
}

pub fn map<const N: usize>(fields: [(&str, Value); N]) -> Value {
    Value::Map(fields.map(|(name, value)| (name.into(), value)).into())
}
