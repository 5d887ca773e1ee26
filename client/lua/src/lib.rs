//! The native part of the Lua module. One library serves Lua 5.4 and LuaJIT.
//!
//! Each function returns what `pcall` would. If an error is not the called function's own, the
//! first result is nil instead of false. Raising errors is left to Lua code.

mod push;
mod read;
mod sessions;
mod stack;

use std::ffi::c_int;
use std::mem::ManuallyDrop;

use stack::{Stack, StackValue};

fn open(stack: Stack) -> c_int {
    stack.push_table(0, 3);
    stack.set_function(c"connect", connect);
    stack.set_function(c"call", call);
    stack.set_function(c"batch", batch);
    1
}

/// `connect(enclave)`
extern "C-unwind" fn connect(stack: Stack) -> c_int {
    let work = || sessions::connect(text(&stack, 1)?).map_err(|error| error.to_string());
    answer(stack, work, |()| {
        stack.push_bool(true);
        Ok(1)
    })
}

/// `call(enclave, function, ...)`
extern "C-unwind" fn call(stack: Stack) -> c_int {
    let work = || {
        let (enclave, function) = (text(&stack, 1)?, text(&stack, 2)?);
        let arguments = read::arguments(stack, 3).map_err(|why| format!("{function}: {why}"))?;
        sessions::call(enclave, function, arguments).map_err(|error| error.to_string())
    };
    answer(stack, work, |outcome| push::as_values(stack, outcome))
}

/// `batch(enclave, function, calls, counts)`, where `counts[i]` is the length of `calls[i]`.
extern "C-unwind" fn batch(stack: Stack) -> c_int {
    let work = || {
        let (enclave, function) = (text(&stack, 1)?, text(&stack, 2)?);
        let calls = read::calls(stack, 3, 4).map_err(|why| format!("{function}: {why}"))?;
        sessions::batch(enclave, function, calls).map_err(|error| error.to_string())
    };
    answer(stack, work, |outcomes| {
        stack.push_bool(true);
        stack.push_table(outcomes.len(), 0);
        for (position, outcome) in (1..).zip(outcomes) {
            stack.push_integer(position);
            push::as_table(stack, outcome)?;
            stack.set();
        }
        Ok(2)
    })
}

fn text(stack: &Stack, index: c_int) -> Result<&str, String> {
    match stack.slot(index) {
        StackValue::String(bytes) => str::from_utf8(bytes).ok(),
        _ => None,
    }
    .ok_or_else(|| "the name of an enclave or a function must be UTF-8 text".into())
}

/// If Lua raises an error while the result is pushed, that result is leaked, and nothing else.
fn answer<T>(
    stack: Stack,
    work: impl FnOnce() -> Result<T, String>,
    push: impl FnOnce(&T) -> Result<usize, push::PushError>,
) -> c_int {
    let base = stack.top();
    let done = ManuallyDrop::new(work());
    let pushed = match &*done {
        Ok(result) => push(result),
        Err(why) => Err(why.as_str()),
    };
    let count = pushed.unwrap_or_else(|why| {
        stack.pop(stack.top() - base);
        stack.push_nil();
        stack.push_string(why.as_bytes());
        2
    });
    drop(ManuallyDrop::into_inner(done));
    count as c_int
}
