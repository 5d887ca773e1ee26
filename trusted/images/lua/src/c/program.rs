//! Runs a script to its end, as `lua` does.

use std::ffi::{CStr, c_int};

use donjon_protocol::session::Stream;
use donjon_workload::identity;
use mlua::ffi::{self, lua_State};
use mlua::{Function, Lua, LuaString, Variadic};

use super::interrupt::{self, OUT_OF_MEMORY};
use super::{MainThread, console};

/// Returns the error's text, if there is one.
pub fn call(lua: &Lua, script: Function, arguments: &[String]) -> mlua::Result<Option<LuaString>> {
    let count = arguments.len() as c_int;
    let arguments = Variadic::from_iter(arguments.iter().map(String::as_str));
    // SAFETY: the script and its arguments are all that is on the stack.
    unsafe {
        lua.exec_raw((script, arguments), |state| {
            ffi::luaL_checkstack(state, 1, std::ptr::null());
            ffi::lua_pushcfunction(state, with_traceback);
            ffi::lua_insert(state, 1);
            ffi::lua_pcall(state, count, 0, 1);
            ffi::lua_remove(state, 1);
        })
    }
}

unsafe extern "C-unwind" fn with_traceback(state: *mut lua_State) -> c_int {
    // SAFETY: Lua calls it with the error as its argument.
    unsafe {
        let mut message = ffi::lua_tostring(state, 1);
        if message.is_null() {
            if ffi::luaL_callmeta(state, 1, c"__tostring".as_ptr()) != 0
                && ffi::lua_type(state, -1) == ffi::LUA_TSTRING
            {
                return 1;
            }
            let form: &CStr = c"(error object is a %s value)";
            message = ffi::lua_pushfstring(state, form.as_ptr(), ffi::luaL_typename(state, 1));
        }
        ffi::luaL_traceback(state, state, message, 1);
        1
    }
}

/// Reports the `error`, runs the finalizers, and ends the run.
pub fn end(main: MainThread, error: Option<Vec<u8>>) -> ! {
    console::flush_all();
    if interrupt::reached().is_some() || error.as_deref() == Some(OUT_OF_MEMORY.to_bytes()) {
        donjon_workload::abort(identity().limits.memory_fault());
    }
    if let Some(error) = &error {
        let line = [b"lua: ", &error[..], b"\n"].concat();
        line.chunks(64 << 10).for_each(|piece| donjon_workload::print(Stream::Errors, piece));
    }
    // SAFETY: this function never returns to anything that could use the state.
    unsafe { ffi::lua_close(main.0) };
    donjon_lua_exit(error.is_some().into())
}

/// What `os.exit` calls.
#[unsafe(no_mangle)]
extern "C" fn donjon_lua_exit(status: c_int) -> ! {
    console::flush_all();
    let cause = interrupt::reached().map(|_| identity().limits.memory_fault());
    donjon_workload::exited(status as u8, cause)
}
