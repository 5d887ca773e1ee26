//! All that touches C: Lua's own interface where mlua has none, and the C library.
//!
//! A Lua error is a `longjmp`, so a function that Lua calls holds nothing that needs dropping.

pub mod console;
pub mod convert;
pub mod debug;
mod files;
pub mod heap;
pub mod interrupt;
pub mod loading;
pub mod program;

use std::ffi::{CString, c_int, c_void};

use mlua::ffi::{self, lua_State};
use mlua::{Function, Lua, Value};

unsafe extern "C-unwind" {
    fn __real_lua_newstate(allocate: ffi::lua_Alloc, heap: *mut c_void) -> *mut lua_State;
}

/// `luaL_newstate` sets up warnings as `lua` has them, but takes no allocator.
#[unsafe(no_mangle)]
extern "C-unwind" fn __wrap_lua_newstate(_: ffi::lua_Alloc, _: *mut c_void) -> *mut lua_State {
    let memory = donjon_workload::identity().limits.memory;
    let heap = Box::into_raw(Box::new(heap::LuaHeap::within(memory as usize)));
    // SAFETY: the heap is never freed, and only this state uses it, on one thread at a time.
    unsafe { __real_lua_newstate(heap::allocate, heap.cast()) }
}

/// The main thread of a state that is never freed while the enclave works.
#[derive(Clone, Copy)]
pub struct MainThread(*mut lua_State);

// SAFETY: it is used only by the thread that holds the `Vm`.
unsafe impl Send for MainThread {}

/// A state with all the standard libraries.
pub fn new_state() -> (Lua, MainThread) {
    // SAFETY: the smallest heap holds the libraries, so none of this fails.
    unsafe {
        let state = ffi::luaL_newstate();
        ffi::luaL_openlibs(state);
        // As `lua` does.
        ffi::lua_gc(state, ffi::LUA_GCGEN, 0, 0);
        (Lua::get_or_init_from_ptr(state).clone(), MainThread(state))
    }
}

/// Each upvalue of a Lua function: its id, which is equal in functions that share it, its name and
/// its value.
pub fn upvalues(lua: &Lua, function: &Function) -> mlua::Result<Vec<(usize, Vec<u8>, Value)>> {
    let mut upvalues = Vec::new();
    for index in 1.. {
        let mut found = None;
        // SAFETY: the function is at 1, and keeps the name alive while it is copied.
        let (_, value): (Value, Value) = unsafe {
            lua.exec_raw(function, |state| {
                let name = ffi::lua_getupvalue(state, 1, index);
                if !name.is_null() {
                    let name = std::ffi::CStr::from_ptr(name).to_bytes().to_vec();
                    found = Some((ffi::lua_upvalueid(state, 1, index) as usize, name));
                }
            })?
        };
        let Some((identity, name)) = found else { break };
        upvalues.push((identity, name, value));
    }
    Ok(upvalues)
}

/// Makes these the whole environment.
pub fn set_environment<'a>(variables: impl Iterator<Item = (&'a String, &'a String)>) {
    let text = |text: &str| CString::new(text).unwrap_or_default();
    // SAFETY: the core's threads read no variables by now, and the caller holds the `Vm`.
    unsafe {
        libc::clearenv();
        for (name, value) in variables {
            libc::setenv(text(name).as_ptr(), text(value).as_ptr(), 1);
        }
    }
}

pub fn terminate(status: c_int) -> ! {
    // SAFETY: it has no preconditions.
    unsafe { libc::_exit(status) }
}
