//! What may become a function: text, the enclave's own bytecode, and the owner's C modules.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::fs;
use std::io::Write;
use std::path::Path;

use donjon_workload::workspace;
use mlua::ffi::{self, lua_State};
use mlua::{Function, Lua};

thread_local!(static OWN_BYTECODE: Cell<bool> = const { Cell::new(false) });

unsafe extern "C-unwind" {
    fn __real_lua_load(
        state: *mut lua_State,
        reader: ffi::lua_Reader,
        data: *mut c_void,
        name: *const c_char,
        mode: *const c_char,
    ) -> c_int;
}

/// Every chunk passes here. Lua does not check bytecode, so a script could forge pointers with it.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn __wrap_lua_load(
    state: *mut lua_State,
    reader: ffi::lua_Reader,
    data: *mut c_void,
    name: *const c_char,
    mode: *const c_char,
) -> c_int {
    // SAFETY: the caller keeps the function's contract, by which `mode` is null or a C string.
    unsafe {
        let mode = match OWN_BYTECODE.take() {
            true => c"b",
            false if mode.is_null() || CStr::from_ptr(mode).to_bytes().contains(&b't') => c"t",
            false => c"",
        };
        __real_lua_load(state, reader, data, name, mode.as_ptr())
    }
}

/// `bytecode` must come from this enclave's compiler.
pub fn own_bytecode(lua: &Lua, bytecode: &[u8]) -> mlua::Result<Function> {
    // SAFETY: nothing runs between setting the flag and the load that takes it.
    unsafe {
        lua.exec_raw((), |state| {
            OWN_BYTECODE.set(true);
            let (start, name) = (bytecode.as_ptr().cast(), c"=snapshot".as_ptr());
            if ffi::luaL_loadbufferx(state, start, bytecode.len(), name, c"b".as_ptr()) != 0 {
                ffi::lua_error(state);
            }
        })
    }
}

/// A shared object, which is never unloaded.
#[derive(Clone, Copy)]
pub struct SharedObject(usize);

impl SharedObject {
    /// `path` must be out of the reach of Lua's libraries, and no other object may have had it.
    pub fn open(path: &Path, bytes: &[u8]) -> Result<Self, String> {
        let written = workspace::create(path).and_then(|mut file| file.write_all(bytes));
        written.map_err(|error| error.to_string())?;
        let name = CString::new(path.as_os_str().as_encoded_bytes()).unwrap_or_default();
        // SAFETY: this runs the object's constructors, and the owner has chosen to trust its code.
        let handle = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW) };
        let opened = match handle.is_null() {
            // SAFETY: after a failure, `dlerror` returns a C string for this thread.
            true => Err(unsafe { CStr::from_ptr(libc::dlerror()) }.to_string_lossy().into()),
            false => Ok(Self(handle as usize)),
        };
        opened.inspect_err(|_| drop(fs::remove_file(path)))
    }

    /// The function that opens the module of this name.
    pub fn opener(self, lua: &Lua, module: &str) -> mlua::Result<Option<Function>> {
        let module = module.split('-').next().unwrap_or(module).replace('.', "_");
        let symbol = CString::new(format!("luaopen_{module}")).unwrap_or_default();
        // SAFETY: the handle is never closed, and the name is a C string.
        let address = unsafe { libc::dlsym(self.0 as *mut c_void, symbol.as_ptr()) };
        // SAFETY: by Lua's convention, a symbol of this name is a `lua_CFunction`.
        unsafe {
            let opener = std::mem::transmute::<*mut c_void, Option<ffi::lua_CFunction>>(address);
            opener.map(|opener| lua.create_c_function(opener)).transpose()
        }
    }
}
