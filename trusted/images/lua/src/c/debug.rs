//! The part of the `debug` library with which a script cannot corrupt memory.
//!
//! C code trusts its upvalues, its stack and its userdata's metatables, and the interpreter trusts
//! its temporaries. All of those stay hidden, and so do the running C functions that no
//! standard library holds.

use std::ffi::c_int;

use mlua::ffi::{self, lua_CFunction, lua_State};
use mlua::{Function, Lua, Table, Value};

const REMOVED: [&str; 5] = ["debug", "getregistry", "getuservalue", "setlocal", "setuservalue"];
const GUARDED: [(&str, lua_CFunction); 6] = [
    ("getinfo", hiding_c_functions),
    ("getlocal", hiding_temporaries),
    ("getmetatable", not_for_userdata),
    ("setmetatable", not_for_userdata),
    ("getupvalue", not_for_c_functions),
    ("setupvalue", not_for_c_functions),
];

pub fn restrict(lua: &Lua, debug: &Table, libraries: &Table) -> mlua::Result<()> {
    REMOVED.iter().try_for_each(|name| debug.raw_set(*name, mlua::Nil))?;
    let public = lua.create_table()?;
    for (name, guard) in GUARDED {
        let stock: Function = debug.raw_get(name)?;
        // SAFETY: each guard expects two upvalues: the library's own function, and the `public`
        // set.
        let guarded: Function = unsafe {
            lua.exec_raw((stock, &public), |state| ffi::lua_pushcclosure(state, guard, 2))?
        };
        debug.raw_set(name, guarded)?;
    }
    libraries.for_each(|_: Value, library: Table| {
        library.for_each(|_: Value, it: Value| public.raw_set(it, true))
    })
}

/// Runs the library's own function in the guard's frame, so that stack levels keep their meaning.
///
/// # Safety
/// Lua has called a guard with `state`.
unsafe fn stock(state: *mut lua_State) -> c_int {
    // SAFETY: by the contract above. None of these functions has upvalues of its own.
    unsafe { ffi::lua_tocfunction(state, ffi::lua_upvalueindex(1)).map_or(0, |it| it(state)) }
}

unsafe extern "C-unwind" fn hiding_c_functions(state: *mut lua_State) -> c_int {
    // SAFETY: Lua calls it, and leaves it room for twenty values.
    unsafe {
        let was_given = ffi::lua_type(state, 1) == ffi::LUA_TFUNCTION;
        let results = stock(state);
        if !was_given && ffi::lua_type(state, -1) == ffi::LUA_TTABLE {
            ffi::lua_getfield(state, -1, c"func".as_ptr());
            let is_c = ffi::lua_iscfunction(state, -1) != 0;
            let is_public = ffi::lua_rawget(state, ffi::lua_upvalueindex(2)) != ffi::LUA_TNIL;
            ffi::lua_pop(state, 1);
            if is_c && !is_public {
                ffi::lua_pushnil(state);
                ffi::lua_setfield(state, -2, c"func".as_ptr());
            }
        }
        results
    }
}

unsafe extern "C-unwind" fn hiding_temporaries(state: *mut lua_State) -> c_int {
    // SAFETY: Lua calls it. Of two results, the first is a name.
    unsafe {
        let results = stock(state);
        let name = || std::ffi::CStr::from_ptr(ffi::lua_tostring(state, -2)).to_bytes();
        if results == 2 && name().ends_with(b"temporary)") {
            ffi::lua_pushnil(state);
            return 1;
        }
        results
    }
}

unsafe extern "C-unwind" fn not_for_userdata(state: *mut lua_State) -> c_int {
    // SAFETY: Lua calls it.
    unsafe {
        let is_allowed = ffi::lua_isuserdata(state, 1) == 0;
        ffi::luaL_argcheck(state, is_allowed.into(), 1, c"not for userdata in an enclave".as_ptr());
        stock(state)
    }
}

unsafe extern "C-unwind" fn not_for_c_functions(state: *mut lua_State) -> c_int {
    // SAFETY: Lua calls it.
    unsafe {
        let is_allowed = ffi::lua_iscfunction(state, 1) == 0;
        ffi::luaL_argcheck(
            state,
            is_allowed.into(),
            1,
            c"not for C functions in an enclave".as_ptr(),
        );
        stock(state)
    }
}
