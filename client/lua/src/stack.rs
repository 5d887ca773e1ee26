//! Lua's stack, through the functions that Lua 5.4 and LuaJIT have in common.
//!
//! Whatever makes a string or a table can raise a Lua error, for want of memory or from a
//! finalizer, and so leave by `longjmp`. No frame may then own anything that needs dropping.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::LazyLock;

const NIL: c_int = 0;
const BOOLEAN: c_int = 1;
const NUMBER: c_int = 3;
const STRING: c_int = 4;
const TABLE: c_int = 5;
const FUNCTION: c_int = 6;
const THREAD: c_int = 8;

/// Up to this bound, a float holds every integer exactly.
const EXACT: u64 = 1 << 53;

pub type CFunction = extern "C-unwind" fn(Stack) -> c_int;
type IsInteger = unsafe extern "C" fn(Stack, c_int) -> c_int;

unsafe extern "C-unwind" {
    fn lua_gettop(stack: Stack) -> c_int;
    fn lua_settop(stack: Stack, top: c_int);
    fn lua_checkstack(stack: Stack, slots: c_int) -> c_int;
    fn lua_type(stack: Stack, index: c_int) -> c_int;
    fn lua_toboolean(stack: Stack, index: c_int) -> c_int;
    fn lua_tointegerx(stack: Stack, index: c_int, is_one: *mut c_int) -> i64;
    fn lua_tonumberx(stack: Stack, index: c_int, is_one: *mut c_int) -> f64;
    fn lua_tolstring(stack: Stack, index: c_int, length: *mut usize) -> *const u8;
    fn lua_next(stack: Stack, index: c_int) -> c_int;
    fn lua_pushnil(stack: Stack);
    fn lua_pushboolean(stack: Stack, truth: c_int);
    fn lua_pushinteger(stack: Stack, number: i64);
    fn lua_pushnumber(stack: Stack, number: f64);
    fn lua_pushlstring(stack: Stack, bytes: *const u8, length: usize);
    fn lua_pushcclosure(stack: Stack, function: CFunction, upvalues: c_int);
    fn lua_createtable(stack: Stack, items: c_int, fields: c_int);
    fn lua_rawget(stack: Stack, index: c_int);
    fn lua_rawset(stack: Stack, index: c_int);
    fn lua_setfield(stack: Stack, index: c_int, name: *const c_char);
}

/// LuaJIT has neither this function nor integers.
static IS_INTEGER: LazyLock<Option<IsInteger>> = LazyLock::new(|| {
    // SAFETY: where this symbol exists it is Lua's, of this type, and null is `None`.
    unsafe { std::mem::transmute(libc::dlsym(libc::RTLD_DEFAULT, c"lua_isinteger".as_ptr())) }
});

/// The stack of a running C function. Only Lua makes one. The users of this module keep to Lua's
/// rules: they reserve the slots that they fill, and pass a table's index where one is expected.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Stack(*mut c_void);

pub enum StackValue<'a> {
    Nil,
    Bool(bool),
    Integer(i64),
    Float(f64),
    /// Valid while the string stays on the stack.
    String(&'a [u8]),
    Table,
    /// The value's type, in words.
    Other(&'static str),
}

pub fn holds_exactly(number: i64) -> bool {
    number.unsigned_abs() <= EXACT || IS_INTEGER.is_some()
}

impl Stack {
    pub fn top(self) -> c_int {
        // SAFETY: the stack is live.
        unsafe { lua_gettop(self) }
    }

    pub fn pop(self, count: c_int) {
        // SAFETY: the caller has pushed at least `count` values.
        unsafe { lua_settop(self, -1 - count) }
    }

    #[must_use]
    pub fn reserve(self, slots: usize) -> bool {
        // SAFETY: the stack is live.
        c_int::try_from(slots).is_ok_and(|slots| unsafe { lua_checkstack(self, slots) } != 0)
    }

    pub fn slot(&self, index: c_int) -> StackValue<'_> {
        // SAFETY: each value is read as the type that it has, which converts nothing and cannot
        // raise. A string's bytes do not move.
        unsafe {
            match lua_type(*self, index) {
                ..=NIL => StackValue::Nil,
                BOOLEAN => StackValue::Bool(lua_toboolean(*self, index) != 0),
                NUMBER => match *IS_INTEGER {
                    Some(is_integer) if is_integer(*self, index) != 0 => {
                        StackValue::Integer(lua_tointegerx(*self, index, null_mut()))
                    }
                    Some(_) => StackValue::Float(lua_tonumberx(*self, index, null_mut())),
                    None => whole_or_float(lua_tonumberx(*self, index, null_mut())),
                },
                STRING => {
                    let mut length = 0;
                    let bytes = lua_tolstring(*self, index, &mut length);
                    StackValue::String(std::slice::from_raw_parts(bytes, length))
                }
                TABLE => StackValue::Table,
                FUNCTION => StackValue::Other("a function"),
                THREAD => StackValue::Other("a coroutine"),
                _ => StackValue::Other("userdata"),
            }
        }
    }

    /// Replaces the key on top by the next key of `table` and its value, if there is one.
    pub fn next(self, table: c_int) -> bool {
        // SAFETY: the key is nil or the one that this gave last, and no Lua code has run since.
        unsafe { lua_next(self, table) != 0 }
    }

    pub fn push_item(self, table: c_int, position: i64) {
        self.push_integer(position);
        // SAFETY: there is a table at `table`, and a key on top.
        unsafe { lua_rawget(self, table) }
    }

    pub fn push_nil(self) {
        // SAFETY: a slot is reserved.
        unsafe { lua_pushnil(self) }
    }

    pub fn push_bool(self, truth: bool) {
        // SAFETY: a slot is reserved.
        unsafe { lua_pushboolean(self, truth.into()) }
    }

    pub fn push_integer(self, number: i64) {
        // SAFETY: a slot is reserved.
        unsafe { lua_pushinteger(self, number) }
    }

    pub fn push_float(self, number: f64) {
        // SAFETY: a slot is reserved.
        unsafe { lua_pushnumber(self, number) }
    }

    pub fn push_string(self, bytes: &[u8]) {
        // SAFETY: a slot is reserved, and Lua copies the bytes.
        unsafe { lua_pushlstring(self, bytes.as_ptr(), bytes.len()) }
    }

    pub fn push_table(self, items: usize, fields: usize) {
        let hint = |count| c_int::try_from(count).unwrap_or(0);
        // SAFETY: a slot is reserved.
        unsafe { lua_createtable(self, hint(items), hint(fields)) }
    }

    /// Pops a key and a value into the table beneath them.
    pub fn set(self) {
        // SAFETY: the caller has pushed all three.
        unsafe { lua_rawset(self, -3) }
    }

    /// Adds a function to the table on top.
    pub fn set_function(self, name: &CStr, function: CFunction) {
        // SAFETY: a slot is reserved, above a table.
        unsafe {
            lua_pushcclosure(self, function, 0);
            lua_setfield(self, -2, name.as_ptr());
        }
    }
}

fn whole_or_float(number: f64) -> StackValue<'static> {
    let whole = number as i64;
    let is_whole = (whole as f64).to_bits() == number.to_bits() && whole.unsigned_abs() <= EXACT;
    if is_whole { StackValue::Integer(whole) } else { StackValue::Float(number) }
}

/// What `require "libdonjon_lua"` calls.
#[unsafe(no_mangle)]
extern "C-unwind" fn luaopen_libdonjon_lua(stack: Stack) -> c_int {
    crate::open(stack)
}
