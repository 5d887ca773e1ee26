//! One call into a library, and the services that `donjon_module.h` offers it meanwhile.
//!
//! Each service has the safety contract that the header gives: a live call, used by one thread at
//! a time, and pointers to as much as their lengths say.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io::Write;

use donjon_c_values::{Lent, raw};
use donjon_protocol::fault::Fault;
use donjon_protocol::session::MAX_VALUE;
use donjon_protocol::value::Value;

use crate::loader::EntryPoint;
use crate::storage;

/// How much of a library's error message goes to the caller.
const MAX_MESSAGE: usize = 16 << 10;

static SERVICES: raw::Services = raw::Services { give, give_buffer, fail, log, get, put, remove };

/// The library is given the address of `public`, which is also the address of the whole context.
#[repr(C)]
struct CallContext {
    public: raw::Call,
    result: Result<Value, Fault>,
    /// The last reason for a failure.
    fault: Option<Fault>,
    /// The values that were read from storage. The library may point into them until the call ends.
    lent: Vec<Lent>,
}

pub fn invoke(entry: EntryPoint, arguments: Vec<Value>) -> Result<Value, Fault> {
    let arguments = Lent::new(Value::List(arguments));
    let public = raw::Call {
        services: &SERVICES,
        arguments: std::ptr::with_exposed_provenance(arguments.view.word as usize),
        count: arguments.view.length,
    };
    let mut context =
        CallContext { public, result: Ok(Value::Null), fault: None, lent: Vec::new() };
    // SAFETY: the context and the arguments outlive the call. The rest is up to the owner's code.
    match unsafe { entry.0((&raw mut context).cast()) } {
        0 => context.result,
        status => Err(context
            .fault
            .unwrap_or_else(|| Fault::failed(format!("the function failed with {status}")))),
    }
}

impl CallContext {
    /// # Safety
    /// `call` is live, and no other reference to its context is in use.
    unsafe fn of<'a>(call: *mut raw::Call) -> &'a mut Self {
        // SAFETY: every call that a library has is the start of a context.
        unsafe { &mut *call.cast() }
    }

    fn status(&mut self, outcome: Result<(), Fault>) -> c_int {
        let Err(fault) = outcome else { return 0 };
        self.fault = Some(fault);
        -1
    }

    /// A result that is refused fails the call even if the library takes no notice.
    fn set_result(&mut self, result: Result<Value, Fault>) -> c_int {
        let status = self.status(result.as_ref().map(drop).map_err(Fault::clone));
        self.result = result;
        status
    }
}

unsafe extern "C" fn give(call: *mut raw::Call, value: *const raw::Value) -> c_int {
    // SAFETY: the library passes a valid value. It may point into the result that it replaces, so
    // it is copied before the context is borrowed.
    let value = unsafe { donjon_c_values::copy(&*value) };
    // SAFETY: the library passes a live call, from one thread at a time.
    unsafe { CallContext::of(call) }.set_result(value)
}

unsafe extern "C" fn give_buffer(call: *mut raw::Call, length: usize) -> *mut u8 {
    // SAFETY: the library passes a live call, from one thread at a time.
    let context = unsafe { CallContext::of(call) };
    context.set_result(match length {
        ..=MAX_VALUE => Ok(Value::Bytes(vec![0; length])),
        _ => Err(donjon_c_values::too_large()),
    });
    match &mut context.result {
        Ok(Value::Bytes(buffer)) => buffer.as_mut_ptr(),
        _ => std::ptr::null_mut(),
    }
}

unsafe extern "C" fn fail(call: *mut raw::Call, message: *const u8, length: usize) {
    // SAFETY: the library passes a live call, from one thread at a time.
    let context = unsafe { CallContext::of(call) };
    // SAFETY: the library passes `length` readable bytes.
    let message = unsafe { raw::slice(message, length.min(MAX_MESSAGE)) };
    context.fault = Some(Fault::failed(String::from_utf8_lossy(message)));
}

unsafe extern "C" fn log(_: *mut raw::Call, line: *const u8, length: usize) {
    // SAFETY: the library passes `length` readable bytes.
    let line = unsafe { raw::slice(line, length) };
    // It fails only if the library has closed the stream.
    let _ = std::io::stderr().write_all(&[line, b"\n"].concat());
}

unsafe extern "C" fn get(
    call: *mut raw::Call,
    key: *const u8,
    length: usize,
    out: *mut raw::Value,
) -> c_int {
    // SAFETY: the library passes a live call, from one thread at a time.
    let context = unsafe { CallContext::of(call) };
    // SAFETY: the library passes `length` readable bytes.
    let key = unsafe { raw::slice(key, length) };
    let outcome = storage::get(key).map(|value| {
        let lent = Lent::new(value);
        // SAFETY: the library passes a place for one value.
        unsafe { out.write(lent.view) };
        if !matches!(lent.view.kind, raw::NULL | raw::BOOL | raw::INT | raw::FLOAT) {
            context.lent.push(lent);
        }
    });
    context.status(outcome)
}

unsafe extern "C" fn put(
    call: *mut raw::Call,
    key: *const u8,
    length: usize,
    value: *const raw::Value,
) -> c_int {
    // SAFETY: the library passes a valid value.
    let value = unsafe { donjon_c_values::copy(&*value) };
    // SAFETY: the library passes `length` readable bytes.
    let key = unsafe { raw::slice(key, length) };
    // SAFETY: the library passes a live call, from one thread at a time.
    let context = unsafe { CallContext::of(call) };
    let outcome = value.and_then(|it| storage::put(key, &it));
    context.status(outcome)
}

unsafe extern "C" fn remove(call: *mut raw::Call, key: *const u8, length: usize) -> c_int {
    // SAFETY: the library passes a live call, from one thread at a time.
    let context = unsafe { CallContext::of(call) };
    // SAFETY: the library passes `length` readable bytes.
    let key = unsafe { raw::slice(key, length) };
    let outcome = storage::remove(key);
    context.status(outcome)
}
