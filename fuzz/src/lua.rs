//! The lua image's own readers, over the system's Lua 5.4. The image is a program, so the files
//! that hold them are compiled here again.

#[allow(unsafe_code)]
#[path = "../../trusted/images/lua/src/c/convert.rs"]
mod convert;
#[path = "../../trusted/images/lua/src/state/prototypes.rs"]
mod prototypes;

use donjon_protocol::encoding::{decode, encode};
use donjon_protocol::fault::Fault;
use donjon_protocol::value::Value;
use mlua::Lua;
use mlua::chunk::ChunkMode;

use crate::order::sorted;

#[allow(unsafe_code)]
#[link(name = "lua5.4")]
unsafe extern "C" {}

thread_local!(static LUA: Lua = Lua::new());

/// Stands in for the image's function of this name, which needs an enclave.
pub fn fault(error: mlua::Error) -> Fault {
    Fault::failed(error)
}

/// What Lua hands back fits in the answer to a batch, and would come back the same again.
pub fn check_value(value: &Value) -> Option<()> {
    let echo = |value| {
        LUA.with(|lua| {
            convert::AnswerBudget::new()
                .take(lua, &convert::into_lua(lua, std::slice::from_ref(value))?[0])
        })
    };
    let once = echo(value).ok()?;
    decode::<Value>(&encode(&[[&once]])).unwrap();
    assert_eq!(sorted(&echo(&once).unwrap()), sorted(&once));
    Some(())
}

/// Whatever Lua compiles can be taken apart, and each function that is taken out is itself.
pub fn check_source(source: &[u8]) -> Option<()> {
    let load = |bytes: &[u8], mode| {
        LUA.with(|lua| lua.load(bytes).set_name("@a.lua").set_mode(mode).into_function())
    };
    let main = load(source, ChunkMode::Text).ok()?;
    let chunk = prototypes::Chunk::new(main.dump(false), main.dump(true)).unwrap();
    assert_eq!(chunk.function((0, 0), 1, &[]).unwrap(), main.dump(false));
    for lines in (1..8).flat_map(|first| (first..8).map(move |last| (first, last))) {
        for bytecode in (0..4).flat_map(|upvalues| chunk.function(lines, upvalues, &[])) {
            assert_eq!(load(&bytecode, ChunkMode::Binary).unwrap().dump(false), bytecode);
        }
    }
    Some(())
}
