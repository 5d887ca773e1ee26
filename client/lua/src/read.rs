//! From Lua's values to the arguments of a call. Nothing here can raise a Lua error.

use std::ffi::c_int;

use donjon_protocol::lua;
use donjon_protocol::session::MAX_VALUE;
use donjon_protocol::value::{MAX_DEPTH, MAX_ITEMS, Value};

use crate::stack::{Stack, StackValue};

/// The arguments that lie on the stack, from `first` to the top.
pub fn arguments(stack: Stack, first: c_int) -> Result<Vec<Value>, String> {
    let mut reader = ArgumentReader { stack, items: 0, bytes: 0, deepest: MAX_DEPTH };
    let indexes = (first..=stack.top()).zip(1..);
    indexes.map(|(index, position)| reader.argument(index, position)).collect()
}

/// A list of arguments for each call, from a list of tables and a list of their lengths.
pub fn calls(stack: Stack, tables: c_int, lengths: c_int) -> Result<Vec<Value>, String> {
    let is_table = |index| matches!(stack.slot(index), StackValue::Table);
    if !is_table(tables) || !is_table(lengths) {
        return Err("a batch is a list of lists of arguments".into());
    }
    let mut reader = ArgumentReader { stack, items: 1, bytes: 0, deepest: MAX_DEPTH - 1 };
    let (mut calls, table) = (Vec::new(), stack.top() + 1);
    loop {
        let number = calls.len() as i64 + 1;
        stack.push_item(tables, number);
        stack.push_item(lengths, number);
        let call = match (stack.slot(table), stack.slot(table + 1)) {
            (StackValue::Nil, _) => return Ok(calls),
            (StackValue::Table, StackValue::Integer(count)) => reader.call(table, count),
            _ => Err("it is not a list of arguments".into()),
        };
        calls.push(call.map_err(|why| format!("call {number} of the batch: {why}"))?);
        stack.pop(2);
    }
}

struct ArgumentReader {
    stack: Stack,
    items: usize,
    bytes: usize,
    deepest: usize,
}

impl ArgumentReader {
    fn call(&mut self, table: c_int, count: i64) -> Result<Value, String> {
        let stack = self.stack;
        self.items += 1;
        let arguments = (1..=count).map(|position| {
            stack.push_item(table, position);
            self.argument(stack.top(), position).inspect(|_| stack.pop(1))
        });
        arguments.collect::<Result<_, _>>().map(Value::List)
    }

    fn argument(&mut self, index: c_int, position: i64) -> Result<Value, String> {
        self.value(index, 1).map_err(|why| format!("argument {position} cannot be sent: {why}"))
    }

    fn value(&mut self, index: c_int, depth: usize) -> Result<Value, String> {
        self.items += 1;
        if self.items > MAX_ITEMS {
            return Err(format!("a call or a batch takes at most {MAX_ITEMS} items"));
        }
        let stack = self.stack;
        Ok(match stack.slot(index) {
            StackValue::Nil => Value::Null,
            StackValue::Bool(truth) => Value::Bool(truth),
            StackValue::Integer(number) => number.into(),
            StackValue::Float(number) => lua::float(number),
            StackValue::String(bytes) => {
                self.bytes += bytes.len();
                if self.bytes > MAX_VALUE {
                    return Err(format!("a call or a batch takes at most {}M", MAX_VALUE >> 20));
                }
                lua::string(bytes)
            }
            StackValue::Table => self.table(index, depth)?,
            StackValue::Other(what) if depth == 1 => return Err(format!("it is {what}")),
            StackValue::Other(what) => return Err(format!("it holds {what}")),
        })
    }

    fn table(&mut self, table: c_int, depth: usize) -> Result<Value, String> {
        let (stack, mut read, mut next) = (self.stack, lua::Table::default(), 1);
        if depth >= self.deepest || !stack.reserve(2) {
            return Err(format!("it contains itself, or is nested {} deep", self.deepest));
        }
        stack.push_nil();
        let key = stack.top();
        while stack.next(table) {
            // The positions of a list are not sent, and so do not count as items.
            let name = match stack.slot(key) {
                StackValue::Integer(position) if position == next => position.into(),
                _ => self.value(key, depth + 1)?,
            };
            read.insert(name, self.value(key + 1, depth + 1)?);
            next += 1;
            stack.pop(1);
        }
        Ok(read.into())
    }
}
