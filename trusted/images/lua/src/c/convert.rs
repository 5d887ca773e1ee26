//! Converts between Lua's values and those on the wire. It works directly on Lua's stack, since
//! mlua would make a protected call for each item of a table.

use std::ffi::{CStr, c_int};

use donjon_protocol::fault::Fault;
use donjon_protocol::lua::{self as rules, Shape};
use donjon_protocol::session::{MAX_ENCODED_VALUE, MAX_VALUE};
use donjon_protocol::text::Size;
use donjon_protocol::value::{MAX_DEPTH, MAX_ITEMS, Value};
use mlua::ffi::{self, lua_State};
use mlua::{Lua, MultiValue};

use crate::vm::fault;

/// The outcomes of a batch lie this deep in its answer.
const WRAPPING: usize = 2;
/// Reserved beside the arguments, since Lua doubles a stack that is only a few slots short.
const SLOTS_FOR_A_CALL: usize = 256;

pub fn into_lua(lua: &Lua, values: &[Value]) -> Result<MultiValue, Fault> {
    let mut unfit = None;
    // SAFETY: the call is protected, and `unfit` is set only once Lua is done.
    let pushed = unsafe {
        lua.exec_raw((), |state| {
            reserve(state, values.len() + SLOTS_FOR_A_CALL);
            unfit = values.iter().try_for_each(|it| push(state, it)).err();
        })
    };
    unfit.map_or(pushed.map_err(fault), Err)
}

/// Grows the stack. If memory is short it collects garbage first, which Lua would not do here.
///
/// # Safety
/// As for [`push`].
unsafe fn reserve(state: *mut lua_State, slots: usize) {
    let slots = c_int::try_from(slots).unwrap_or(c_int::MAX);
    // SAFETY: by the contract above.
    unsafe {
        if ffi::lua_checkstack(state, slots) == 0 {
            ffi::lua_gc(state, ffi::LUA_GCCOLLECT);
            ffi::luaL_checkstack(state, slots, std::ptr::null());
        }
    }
}

/// # Safety
/// `state` is in a protected call. No frame since then owns anything, for Lua may jump over them.
unsafe fn push(state: *mut lua_State, value: &Value) -> Result<(), Fault> {
    let shape = Shape::of(value)?;
    // SAFETY: by the contract above. A slot is reserved for each value, and each table is at the
    // index given for it.
    unsafe {
        reserve(state, 1);
        match shape {
            Shape::Nil => ffi::lua_pushnil(state),
            Shape::Bool(truth) => ffi::lua_pushboolean(state, truth.into()),
            Shape::Integer(number) => ffi::lua_pushinteger(state, number),
            Shape::Float(number) => ffi::lua_pushnumber(state, number),
            Shape::String(it) => _ = ffi::lua_pushlstring(state, it.as_ptr().cast(), it.len()),
            Shape::List(items) => {
                ffi::lua_createtable(state, items.len() as c_int, 0);
                for (position, item) in (1..).zip(items) {
                    push(state, item)?;
                    ffi::lua_rawseti(state, -2, position);
                }
            }
            Shape::Map(pairs) => {
                ffi::lua_createtable(state, 0, pairs.len() as c_int);
                for (key, item) in pairs {
                    push(state, key)?;
                    push(state, item)?;
                    ffi::lua_rawset(state, -3);
                }
            }
        }
    }
    Ok(())
}

/// What is left of the limits of one answer. A small table can hold one large string many times.
pub struct AnswerBudget {
    items: usize,
    bytes: usize,
}

impl AnswerBudget {
    pub fn new() -> Self {
        Self { items: MAX_ITEMS, bytes: MAX_ENCODED_VALUE }
    }

    /// Accounts for one item that holds this many bytes.
    pub fn spend(&mut self, bytes: usize) -> Result<(), Fault> {
        const LONGEST_HEADER: usize = 9;
        let left = self.items.checked_sub(1).zip(self.bytes.checked_sub(bytes + LONGEST_HEADER));
        (self.items, self.bytes) = left.ok_or_else(|| {
            let size = Size(MAX_VALUE as u64);
            Fault::limit(format!("a result may take {size}, and hold {MAX_ITEMS} items"))
        })?;
        Ok(())
    }

    pub fn take(&mut self, lua: &Lua, value: &mlua::Value) -> Result<Value, Fault> {
        let mut taken = Ok(Value::Null);
        // SAFETY: the call is protected, and the value is at 1.
        let read = unsafe {
            lua.exec_raw::<()>(value, |state| {
                reserve(state, 2 * MAX_DEPTH);
                taken = self.read(state, 1, WRAPPING);
                ffi::lua_settop(state, 0);
            })
        };
        read.map_err(fault).and(taken)
    }

    /// Runs no Lua code, and raises no Lua error.
    ///
    /// # Safety
    /// The stack of `state` has a value at `index`, which counts from the bottom, and room for two
    /// more at each level from `depth` to `MAX_DEPTH`.
    unsafe fn read(
        &mut self,
        state: *mut lua_State,
        index: c_int,
        depth: usize,
    ) -> Result<Value, Fault> {
        // SAFETY: each value is read as the type that it has, and a string stays on the stack.
        unsafe {
            let kind = ffi::lua_type(state, index);
            if kind == ffi::LUA_TSTRING {
                let mut length = 0;
                let bytes = ffi::lua_tolstring(state, index, &mut length);
                self.spend(length)?;
                return Ok(rules::string(std::slice::from_raw_parts(bytes.cast(), length)));
            }
            self.spend(0)?;
            Ok(match kind {
                ffi::LUA_TNIL => Value::Null,
                ffi::LUA_TBOOLEAN => Value::Bool(ffi::lua_toboolean(state, index) != 0),
                ffi::LUA_TNUMBER if ffi::lua_isinteger(state, index) != 0 => {
                    ffi::lua_tointeger(state, index).into()
                }
                ffi::LUA_TNUMBER => rules::float(ffi::lua_tonumber(state, index)),
                // JSON libraries use a null light userdata to keep a null in a table.
                ffi::LUA_TLIGHTUSERDATA if ffi::lua_touserdata(state, index).is_null() => {
                    Value::Null
                }
                ffi::LUA_TTABLE => self.read_table(state, index, depth)?,
                _ => {
                    let kind = CStr::from_ptr(ffi::lua_typename(state, kind)).to_string_lossy();
                    return Err(Fault::failed(format!("a {kind} cannot leave the enclave")));
                }
            })
        }
    }

    /// # Safety
    /// As for [`Self::read`], and the value is a table.
    unsafe fn read_table(
        &mut self,
        state: *mut lua_State,
        index: c_int,
        depth: usize,
    ) -> Result<Value, Fault> {
        // SAFETY: the key and its item have their slots, and nothing changes the table meanwhile.
        unsafe {
            if depth >= MAX_DEPTH {
                return Err(Fault::failed(
                    "a table that holds itself, or is nested too deep, cannot leave the enclave",
                ));
            }
            let mut table = rules::Table::default();
            ffi::lua_pushnil(state);
            let key = ffi::lua_gettop(state);
            while ffi::lua_next(state, index) != 0 {
                table.insert(
                    self.read(state, key, depth + 1)?,
                    self.read(state, key + 1, depth + 1)?,
                );
                ffi::lua_pop(state, 1);
            }
            Ok(table.into())
        }
    }
}
