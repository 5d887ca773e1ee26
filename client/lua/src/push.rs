//! Turns a call's result into Lua values. These functions only borrow, because a Lua error may
//! `longjmp` over their frames.

use donjon_protocol::lua::Shape;
use donjon_protocol::value::Value;

use crate::sessions::CallResult;
use crate::stack::{Stack, holds_exactly};

/// Why a result cannot be given to this Lua.
pub type PushError = &'static str;

const NO_ROOM: PushError = "the results do not fit Lua's stack; return them in a table";

/// Pushes what `pcall` would give, and says how many values that is.
pub fn as_values(stack: Stack, outcome: &CallResult) -> Result<usize, PushError> {
    let (succeeded, values) = parts(outcome);
    stack.reserve(1 + values.len()).then_some(()).ok_or(NO_ROOM)?;
    stack.push_bool(succeeded);
    values.iter().try_for_each(|it| value(stack, it))?;
    Ok(1 + values.len())
}

/// Pushes what `table.pack(pcall(…))` would give.
pub fn as_table(stack: Stack, outcome: &CallResult) -> Result<(), PushError> {
    let (succeeded, values) = parts(outcome);
    stack.push_table(1 + values.len(), 1);
    stack.push_string(b"n");
    stack.push_integer(1 + values.len() as i64);
    stack.set();
    stack.push_integer(1);
    stack.push_bool(succeeded);
    stack.set();
    items(stack, values, 2)
}

fn parts(outcome: &CallResult) -> (bool, &[Value]) {
    match outcome {
        Ok(results) => (true, results),
        Err(raised) => (false, std::slice::from_ref(raised)),
    }
}

fn value(stack: Stack, it: &Value) -> Result<(), PushError> {
    let shape = Shape::of(it).map_err(|_| "a result has no form in Lua")?;
    match shape {
        Shape::Nil => stack.push_nil(),
        Shape::Bool(truth) => stack.push_bool(truth),
        Shape::Integer(number) if holds_exactly(number) => stack.push_integer(number),
        Shape::Integer(_) => {
            return Err("LuaJIT would round an integer past 2^53; send it as text");
        }
        Shape::Float(number) => stack.push_float(number),
        Shape::String(bytes) => stack.push_string(bytes),
        Shape::List(values) => {
            stack.push_table(values.len(), 0);
            items(stack, values, 1)?;
        }
        Shape::Map(pairs) => {
            stack.push_table(0, pairs.len());
            stack.reserve(2).then_some(()).ok_or(NO_ROOM)?;
            for (key, item) in pairs {
                value(stack, key)?;
                value(stack, item)?;
                stack.set();
            }
        }
    }
    Ok(())
}

fn items(stack: Stack, values: &[Value], first: i64) -> Result<(), PushError> {
    stack.reserve(2).then_some(()).ok_or(NO_ROOM)?;
    for (position, item) in (first..).zip(values) {
        stack.push_integer(position);
        value(stack, item)?;
        stack.set();
    }
    Ok(())
}
