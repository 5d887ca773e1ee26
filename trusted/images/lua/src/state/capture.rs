//! Walks from the globals to all that they hold. It does not recurse, since a linked list may be
//! long.

use std::collections::HashMap;
use std::ffi::c_void;

use donjon_protocol::encoding::Bytes;
use donjon_protocol::fault::Fault;
use donjon_protocol::lua::state::{Body, Graph, GraphValue, Object, path};
use donjon_workload::identity;
use mlua::{Function, Table, Value};

use super::is_c;
use super::ties::Tie;
use crate::c;
use crate::vm::Vm;

type LuaAddress = *const c_void;

/// The most that the copy of an item, and of an object, takes in memory and in its encoding
/// together.
const ITEM: usize = size_of::<GraphValue>() + 16;
const OBJECT: usize = 256;
/// What the core needs of the enclave's memory.
const RESERVED: usize = 16 << 20;

struct Capture<'a> {
    vm: &'a Vm,
    with_code: bool,
    graph: Graph,
    builtins: HashMap<LuaAddress, (String, Option<String>)>,
    objects: HashMap<LuaAddress, usize>,
    cells: HashMap<usize, usize>,
    /// The objects that are yet to be described, indexed from 1. They are kept in Lua, since the
    /// number of mlua's references is limited.
    pending: Table,
    pending_places: Vec<(usize, String)>,
    /// The memory that is left for the copy. Taking more would end the enclave, and lose the
    /// globals.
    memory_left: usize,
}

impl Vm {
    /// Without `with_code`, functions and metatables are left behind.
    pub(super) fn capture(&self, with_code: bool) -> Result<(Graph, Vec<Tie>), Fault> {
        let memory = identity().limits.memory as usize;
        self.with_scripts_paused(|| {
            let mut capture = Capture {
                vm: self,
                with_code,
                graph: Graph::default(),
                builtins: self.builtins()?,
                objects: HashMap::new(),
                cells: HashMap::new(),
                pending: self.lua.create_table()?,
                pending_places: Vec::new(),
                memory_left: memory
                    .saturating_sub(c::heap::taken(self.main) + RESERVED.min(memory / 4)),
            };
            let is_own = |key: &Value, value: &Value| self.standard_global(key) != Some(value);
            capture.graph.globals = capture.pairs(&self.lua.globals(), "", is_own)?;
            for name in self.standard_globals.keys() {
                if self.lua.globals().raw_get::<Value>(name.as_str())?.is_nil() {
                    capture.graph.globals.push((
                        GraphValue::String(name.clone().into_bytes().into()),
                        GraphValue::Nil,
                    ));
                }
            }
            while let Some((index, place)) = capture.pending_places.pop() {
                capture.graph.objects[index] = match capture.pending.raw_pop()? {
                    Value::Table(table) => capture.table(&table, &place)?,
                    Value::Function(function) => capture.function(&function, &place)?,
                    _ => unreachable!("only tables and functions are put there"),
                };
            }
            capture.graph.left_behind.sort();
            let ties = if with_code { capture.ties()? } else { Vec::new() };
            Ok((capture.graph, ties))
        })
    }

    fn standard_global(&self, key: &Value) -> Option<&Value> {
        self.standard_globals.get(&*key.as_string()?.to_str().ok()?)
    }

    /// The standard libraries, and those fields of modules that only C can make.
    fn builtins(&self) -> mlua::Result<HashMap<LuaAddress, (String, Option<String>)>> {
        let text = |key: &Value| Some(key.as_string()?.to_str().ok()?.to_string());
        let loaded = self.loaded.pairs::<Value, Value>().flatten();
        let modules = loaded.filter_map(|(name, it)| Some((text(&name)?, it.as_table()?.clone())));
        let modules = modules.filter(|(name, _)| !self.libraries.contains_key(name));
        let mut builtins = HashMap::new();
        // If a value has two names, the later one wins, so the standard libraries come last.
        for (module, table) in modules.chain(self.libraries.clone()) {
            let is_standard = self.libraries.contains_key(&module);
            for (key, value) in table.pairs::<Value, Value>().flatten() {
                let is_c = value.as_function().is_some_and(is_c)
                    || value.is_userdata()
                    || value.is_light_userdata();
                let is_own_global = module == "_G" && self.standard_global(&key) != Some(&value);
                if let (true, Some(field)) = (is_c && !is_own_global, text(&key)) {
                    builtins.insert(value.to_pointer(), (module.clone(), Some(field)));
                }
            }
            if is_standard {
                builtins.insert(table.to_pointer(), (module, None));
            }
        }
        Ok(builtins)
    }
}

impl Capture<'_> {
    fn spend(&mut self, bytes: usize) -> mlua::Result<()> {
        let full = || mlua::Error::MemoryError(String::new());
        self.memory_left = self.memory_left.checked_sub(bytes).ok_or_else(full)?;
        Ok(())
    }

    fn copy(&mut self, bytes: &[u8]) -> mlua::Result<Bytes> {
        self.spend(2 * bytes.len() + 24).map(|()| bytes.to_vec().into())
    }

    fn item(&mut self, value: &Value, place: impl Fn() -> String) -> mlua::Result<GraphValue> {
        self.spend(ITEM)?;
        let address = match value {
            Value::Nil => return Ok(GraphValue::Nil),
            Value::Boolean(truth) => return Ok(GraphValue::Bool(*truth)),
            Value::Integer(number) => return Ok(GraphValue::Integer(*number)),
            Value::Number(number) => return Ok(GraphValue::Float(*number)),
            Value::String(text) => return self.copy(&text.as_bytes()).map(GraphValue::String),
            other => other.to_pointer(),
        };
        if let Some(index) = self.objects.get(&address) {
            return Ok(GraphValue::Object(*index));
        }
        self.spend(OBJECT)?;
        let index = self.graph.objects.len();
        let object = match (self.builtins.get(&address), value) {
            (Some((module, field)), _) if self.with_code => {
                Ok(Object::Builtin(module.clone(), field.clone()))
            }
            (_, Value::Function(_)) if !self.with_code => Err("a function"),
            (_, Value::Function(function)) if is_c(function) => Err("a C function"),
            (None, Value::Table(_) | Value::Function(_)) => {
                self.pending.raw_push(value)?;
                self.pending_places.push((index, place()));
                Ok(Object::Table(Vec::new(), GraphValue::Nil))
            }
            (_, Value::Table(_)) => Err("a standard library"),
            (_, Value::Thread(_)) => Err("a coroutine"),
            _ => Err("userdata"),
        };
        Ok(match object {
            Ok(object) => {
                self.graph.objects.push(object);
                self.objects.insert(address, index);
                GraphValue::Object(index)
            }
            Err(what) => {
                self.graph.left_behind.push((place(), what.into()));
                GraphValue::LeftBehind
            }
        })
    }

    fn pairs(
        &mut self,
        table: &Table,
        place: &str,
        is_wanted: impl Fn(&Value, &Value) -> bool,
    ) -> mlua::Result<Vec<(GraphValue, GraphValue)>> {
        let mut pairs = Vec::new();
        for pair in table.pairs() {
            let (key, value) = pair?;
            if is_wanted(&key, &value) {
                let key = self.item(&key, || format!("{place}(a key)"))?;
                let value = self.item(&value, || path(place, &key))?;
                pairs.push((key, value));
            }
        }
        pairs.shrink_to_fit();
        Ok(pairs)
    }

    fn table(&mut self, table: &Table, place: &str) -> mlua::Result<Object> {
        let metatable = match table.metatable() {
            None => GraphValue::Nil,
            Some(it) if self.with_code => {
                self.item(&Value::Table(it), || format!("{place}(metatable)"))?
            }
            Some(_) => {
                self.graph.left_behind.push((format!("{place}(metatable)"), "a metatable".into()));
                GraphValue::LeftBehind
            }
        };
        Ok(Object::Table(self.pairs(table, place, |_, _| true)?, metatable))
    }

    fn function(&mut self, function: &Function, place: &str) -> mlua::Result<Object> {
        let mut cells = Vec::new();
        for (identity, name, value) in c::upvalues(&self.vm.lua, function)? {
            let fresh = self.graph.cells.len();
            cells.push(*self.cells.entry(identity).or_insert(fresh));
            if cells.last() == Some(&fresh) {
                let item = self.item(&value, || {
                    path(&format!("{place}(upvalues)"), &GraphValue::String(name.clone().into()))
                })?;
                self.graph.cells.push(item);
            }
        }
        Ok(Object::Function(Body::Compiled(self.copy(&function.dump(false))?), cells))
    }

    /// The deployed functions' upvalues that are in the graph, or whose values are.
    fn ties(&mut self) -> mlua::Result<Vec<Tie>> {
        let mut ties = Vec::new();
        for (place, identity, value) in self.vm.script_locals()? {
            // A number has the null address, and so has a JSON library's null.
            let address = Some(value.to_pointer()).filter(|address| !address.is_null());
            let (graph, object) = (&mut self.graph, address.and_then(|it| self.objects.get(&it)));
            let cell = self.cells.get(&identity).copied().or_else(|| {
                graph.cells.push(GraphValue::Object(*object?));
                Some(graph.cells.len() - 1)
            });
            ties.extend(cell.map(|cell| Tie { place, cell }));
        }
        Ok(ties)
    }
}
