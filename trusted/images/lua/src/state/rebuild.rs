//! Makes a graph's tables and functions, and only then changes the globals.

use std::collections::HashMap;

use donjon_protocol::fault::Fault;
use donjon_protocol::lua::state::{Body, Graph, GraphValue, Object, Source};
use mlua::{Error, Function, Table, Value};

use super::prototypes::Chunk;
use super::ties::Tie;
use crate::c::loading;
use crate::code;
use crate::vm::{Vm, fault};

struct Rebuild<'a> {
    vm: &'a Vm,
    /// The objects by index, from 1. They are kept in Lua, since the number of mlua's references is
    /// limited.
    objects: Table,
    /// For each cell that a deployed function has already: that function, and the index of the
    /// upvalue.
    tied: HashMap<usize, (Function, usize)>,
}

impl Vm {
    /// With `replace`, globals that the graph does not name are removed.
    pub(super) fn rebuild(&self, graph: &Graph, ties: &[Tie], replace: bool) -> Result<(), Fault> {
        let objects = self.limited(|| self.require_builtins(graph).map_err(fault))?;
        self.with_scripts_paused(|| {
            let mut tied = HashMap::new();
            for Tie { place, cell } in ties {
                tied.extend(self.find_local(place)?.map(|local| (*cell, local)));
            }
            let rebuild = Rebuild { vm: self, objects, tied };
            rebuild.create(graph)?;
            rebuild.fill(graph)?;
            let (globals, fresh) = (self.lua.globals(), self.lua.create_table()?);
            match replace {
                true => self
                    .standard_globals
                    .iter()
                    .try_for_each(|(name, it)| fresh.raw_set(name.as_str(), it)),
                false => globals.for_each(|key: Value, it: Value| fresh.raw_set(key, it)),
            }?;
            for (key, value) in &graph.globals {
                if let Some(key) = rebuild.value(key)? {
                    // What was left behind stays as it is: a script may have made it anew.
                    let value = rebuild.value(value)?.map_or_else(|| globals.raw_get(&key), Ok)?;
                    fresh.raw_set(key, value)?;
                }
            }
            for (cell, (holder, slot)) in &rebuild.tied {
                if let Some(value) = rebuild.value(graph.cells.get(*cell).ok_or_else(malformed)?)? {
                    self.stock.setupvalue.call::<()>((holder, *slot, value))?;
                }
            }
            globals.for_each(|key: Value, _: Value| globals.raw_set(key, Value::Nil))?;
            fresh.for_each(|key: Value, value: Value| globals.raw_set(key, value))
        })
    }

    fn require_builtins(&self, graph: &Graph) -> mlua::Result<Table> {
        let objects = self.lua.create_table()?;
        for (index, object) in graph.objects.iter().enumerate() {
            let Object::Builtin(module, field) = object else { continue };
            let table: Table = self.stock.require.call(module.as_str())?;
            let found = match field {
                None => Value::Table(table),
                Some(name) if module == "_G" => {
                    self.standard_globals.get(name).cloned().unwrap_or_default()
                }
                Some(name) => table.raw_get(name.as_str())?,
            };
            if let (Value::Nil, Some(field)) = (&found, field) {
                return Err(Error::runtime(format!("the enclave has no {module}.{field}")));
            }
            objects.raw_seti(index + 1, found)?;
        }
        Ok(objects)
    }
}

fn malformed() -> Error {
    Error::runtime("the description of the globals is malformed")
}

impl Rebuild<'_> {
    fn create(&self, graph: &Graph) -> mlua::Result<()> {
        let lua = &self.vm.lua;
        let compile = |Source { name, text }: &Source| {
            let main = code::compile(lua, name, text)?;
            Chunk::new(main.dump(false), main.dump(true)).ok_or_else(malformed)
        };
        let chunks: Vec<_> = graph.sources.iter().map(compile).collect::<mlua::Result<_>>()?;
        for (index, object) in graph.objects.iter().enumerate() {
            let made = match object {
                Object::Builtin(..) => continue,
                Object::Table(..) => Value::Table(lua.create_table()?),
                Object::Function(Body::Compiled(bytecode), _) => {
                    Value::Function(loading::own_bytecode(lua, bytecode)?)
                }
                Object::Function(Body::Written { source, lines, likeness }, upvalues) => {
                    let chunk = chunks.get(*source).ok_or_else(malformed)?;
                    let bytecode = chunk.function(*lines, upvalues.len(), likeness).ok_or_else(|| {
                        let (name, line) = (&graph.sources[*source].name, lines.0);
                        Error::runtime(format!("cannot tell which function {name}:{line} is; give it lines of its own"))
                    })?;
                    Value::Function(loading::own_bytecode(lua, &bytecode)?)
                }
            };
            self.objects.raw_seti(index + 1, made)?;
        }
        Ok(())
    }

    fn fill(&self, graph: &Graph) -> mlua::Result<()> {
        let stock = &self.vm.stock;
        // For each cell: the first function that has it, and the index of the upvalue.
        let mut holders = HashMap::new();
        for (index, object) in (1usize..).zip(&graph.objects) {
            match object {
                Object::Builtin(..) => {}
                Object::Table(pairs, _) => {
                    let table: Table = self.objects.raw_get(index)?;
                    for (key, value) in pairs {
                        if let Some((key, value)) = self.value(key)?.zip(self.value(value)?) {
                            table.raw_set(key, value)?;
                        }
                    }
                }
                Object::Function(_, cells) => {
                    let function: Function = self.objects.raw_get(index)?;
                    for (slot, cell) in (1usize..).zip(cells) {
                        if let Some((holder, its_slot)) = self.tied.get(cell) {
                            stock.upvaluejoin.call::<()>((&function, slot, holder, *its_slot))?;
                            continue;
                        }
                        let (holder, its_slot) = *holders.entry(cell).or_insert((index, slot));
                        let holder: Function = self.objects.raw_get(holder)?;
                        let value = self.value(graph.cells.get(*cell).ok_or_else(malformed)?)?;
                        stock.upvaluejoin.call::<()>((&function, slot, holder, its_slot))?;
                        stock.setupvalue.call::<()>((&function, slot, value))?;
                    }
                }
            }
        }
        // Last, since Lua looks for `__gc` only at the moment when a metatable is set.
        for (index, object) in (1usize..).zip(&graph.objects) {
            if let Object::Table(_, metatable) = object
                && let Some(Value::Table(metatable)) = self.value(metatable)?
            {
                self.objects.raw_get::<Table>(index)?.set_metatable(Some(metatable))?;
            }
        }
        Ok(())
    }

    /// `None` for what was left behind.
    fn value(&self, item: &GraphValue) -> mlua::Result<Option<Value>> {
        Ok(Some(match item {
            GraphValue::LeftBehind => return Ok(None),
            GraphValue::Nil => Value::Nil,
            GraphValue::Bool(truth) => Value::Boolean(*truth),
            GraphValue::Integer(number) => Value::Integer(*number),
            GraphValue::Float(number) => Value::Number(*number),
            GraphValue::String(bytes) => Value::String(self.vm.lua.create_string(&bytes[..])?),
            GraphValue::Object(index) => {
                let object: Option<Value> = self.objects.raw_get(index.saturating_add(1))?;
                object.ok_or_else(malformed)?
            }
        }))
    }
}
