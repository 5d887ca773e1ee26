//! The code that the owner has sent, and the searcher through which `require` finds it.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use donjon_core::ServiceRequest;
use donjon_protocol::crypto::Digest;
use donjon_protocol::lua::{Code, module_name};
use donjon_protocol::value::Value;
use donjon_workload::{ask, identity};
use mlua::{Function, IntoLuaMulti, Lua, MultiValue};
use parking_lot::Mutex;

use crate::c::loading::SharedObject;

/// Files of code, by their names in the workload.
pub type CodeFiles = BTreeMap<String, Arc<[u8]>>;

pub static FILES: Mutex<CodeFiles> = Mutex::new(BTreeMap::new());
/// The modules that the owner has been asked for. Each is asked for only once in a run.
static ASKED: Mutex<Vec<String>> = Mutex::new(Vec::new());
static OBJECTS: Mutex<BTreeMap<Digest, SharedObject>> = Mutex::new(BTreeMap::new());

/// The name under which `require` finds a script.
pub fn stem(script: &str) -> &str {
    script.rsplit_once('.').map_or(script, |(stem, _)| stem)
}

/// Compiles a file's text. Like `lua`, it skips a byte order mark, and a first line that starts
/// with `#`.
pub fn compile(lua: &Lua, path: &str, text: &[u8]) -> mlua::Result<Function> {
    let mut text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    if text.starts_with(b"#") {
        text = &text[text.iter().position(|byte| b"\r\n".contains(byte)).unwrap_or(text.len())..];
    }
    lua.load(text).set_name(format!("@{path}")).into_function()
}

/// Returns one of three things: a loader and its file's name, the reason why there is no loader, or
/// false and an error to raise.
pub fn search(lua: &Lua, name: mlua::Value) -> mlua::Result<MultiValue> {
    let name = name.as_string().and_then(|name| module_name(&name.as_bytes()));
    let Some(name) = name else { return Ok(MultiValue::new()) };
    let mut found = find(lua, &name);
    if found.is_none() && ask_owner(&name) {
        found = find(lua, &name);
    }
    match found {
        Some((path, Ok(loader))) => (loader, path).into_lua_multi(lua),
        Some((path, Err(why))) => {
            let error = format!("error loading module '{name}' from file '{path}':\n\t{why}");
            (false, error).into_lua_multi(lua)
        }
        None => {
            let hint = "it is sought beside the script and on LUA_PATH; C needs --c-modules";
            format!("no module '{name}' from the owner ({hint})").into_lua_multi(lua)
        }
    }
}

fn file(code: Code) -> Option<Arc<[u8]>> {
    FILES.lock().get(&code.name()).cloned()
}

fn find(lua: &Lua, name: &str) -> Option<(String, Result<Function, String>)> {
    let why = |error| crate::vm::fault(error).message;
    let script = format!("{name}.lua");
    if let Some(text) = file(Code::Module(name)).or_else(|| file(Code::Script(&script))) {
        let path = format!("./{}.lua", name.replace('.', "/"));
        let loader = compile(lua, &path, &text).map_err(why);
        return Some((path, loader));
    }
    // One object may hold a module and its submodules.
    let root = name.split('.').next()?;
    let (holder, bytes) =
        [name, root].into_iter().find_map(|it| Some((it, file(Code::CModule(it))?)))?;
    let loader = open(&bytes).and_then(|object| {
        let opener = object.opener(lua, name).map_err(why)?;
        opener.ok_or_else(|| "it has no function that opens this module".into())
    });
    Some((format!("./{}.so", holder.replace('.', "/")), loader))
}

fn ask_owner(name: &str) -> bool {
    let mut asked = ASKED.lock();
    if identity().name.is_some() || asked.iter().any(|earlier| earlier == name) {
        return false;
    }
    asked.push(name.into());
    let Ok(Value::List(file)) = ask(ServiceRequest::Need(name.into())) else { return false };
    let [Value::Text(name), Value::Bytes(bytes)] = &file[..] else { return false };
    FILES.lock().insert(name.clone(), Arc::from(&bytes[..]));
    true
}

fn open(bytes: &[u8]) -> Result<SharedObject, String> {
    let (digest, mut objects) = (Digest::of(bytes), OBJECTS.lock());
    if let Some(object) = objects.get(&digest) {
        return Ok(*object);
    }
    let object = SharedObject::open(Path::new(&format!("/work/objects/{digest}.so")), bytes)?;
    objects.insert(digest, object);
    Ok(object)
}
