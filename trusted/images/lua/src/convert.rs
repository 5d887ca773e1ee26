//! Between Lua's values and those on the wire.

use donjon_protocol::fault::Fault;
use donjon_protocol::lua::{self as rules, Shape};
use donjon_protocol::session::{MAX_ENCODED_VALUE, MAX_VALUE};
use donjon_protocol::text::Size;
use donjon_protocol::value::{MAX_DEPTH, MAX_ITEMS, Value};
use mlua::Lua;

use crate::vm::fault;

/// The outcomes of a batch lie this deep in its answer.
const WRAPPING: usize = 2;

pub fn into_lua(lua: &Lua, value: &Value) -> Result<mlua::Value, Fault> {
    Ok(match Shape::of(value)? {
        Shape::Nil => mlua::Nil,
        Shape::Bool(truth) => mlua::Value::Boolean(truth),
        Shape::Integer(number) => mlua::Value::Integer(number),
        Shape::Float(number) => mlua::Value::Number(number),
        Shape::String(bytes) => mlua::Value::String(lua.create_string(bytes).map_err(fault)?),
        Shape::List(items) => {
            let table = lua.create_table_with_capacity(items.len(), 0).map_err(fault)?;
            for (index, item) in items.iter().enumerate() {
                table.raw_seti(index + 1, into_lua(lua, item)?).map_err(fault)?;
            }
            mlua::Value::Table(table)
        }
        Shape::Map(pairs) => {
            let table = lua.create_table_with_capacity(0, pairs.len()).map_err(fault)?;
            for (key, item) in pairs {
                table.raw_set(into_lua(lua, key)?, into_lua(lua, item)?).map_err(fault)?;
            }
            mlua::Value::Table(table)
        }
    })
}

/// What is left of the limits of one answer. A small table can hold one large string many times.
pub struct Budget {
    items: usize,
    bytes: usize,
}

impl Budget {
    pub fn new() -> Self {
        Self { items: MAX_ITEMS, bytes: MAX_ENCODED_VALUE }
    }

    /// Accounts for one item that holds so many bytes.
    pub fn spend(&mut self, bytes: usize) -> Result<(), Fault> {
        const LONGEST_HEADER: usize = 9;
        let left = self.items.checked_sub(1).zip(self.bytes.checked_sub(bytes + LONGEST_HEADER));
        (self.items, self.bytes) = left.ok_or_else(|| {
            let size = Size(MAX_VALUE as u64);
            Fault::limit(format!("a result may take {size}, and hold {MAX_ITEMS} items"))
        })?;
        Ok(())
    }

    pub fn take(&mut self, value: &mlua::Value) -> Result<Value, Fault> {
        self.take_at(value, WRAPPING)
    }

    fn take_at(&mut self, value: &mlua::Value, depth: usize) -> Result<Value, Fault> {
        if let mlua::Value::String(text) = value {
            let bytes = text.as_bytes();
            return self.spend(bytes.len()).map(|()| rules::string(&bytes));
        }
        self.spend(0)?;
        Ok(match value {
            mlua::Value::Boolean(truth) => Value::Bool(*truth),
            mlua::Value::Integer(number) => Value::from(*number),
            mlua::Value::Number(number) => rules::float(*number),
            // The second is how JSON libraries keep a null in a table.
            null if null.is_nil() || null.is_null() => Value::Null,
            mlua::Value::Table(_) if depth >= MAX_DEPTH => {
                return Err(Fault::failed(
                    "a table that holds itself, or is nested too deep, cannot leave the enclave",
                ));
            }
            mlua::Value::Table(table) => {
                let mut pairs = Vec::with_capacity(table.raw_len().min(1 << 16));
                for pair in table.pairs() {
                    let (key, item) = pair.map_err(fault)?;
                    pairs.push((self.take_at(&key, depth + 1)?, self.take_at(&item, depth + 1)?));
                }
                rules::table(pairs)
            }
            other => {
                let kind = other.type_name();
                return Err(Fault::failed(format!("a {kind} cannot leave the enclave")));
            }
        })
    }
}
