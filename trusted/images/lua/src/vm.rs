//! The one Lua state: how it is set up, limited, and given code.

use std::collections::{BTreeMap, HashMap};

use donjon_protocol::fault::Fault;
use donjon_protocol::lua::Code;
use donjon_workload::identity;
use mlua::{Function, Lua, Table, Value};

use crate::c::interrupt::{self, Limit};
use crate::c::{self, MainThread, console, heap, program};
use crate::code::{self, CodeFiles, FILES};
use crate::watchdog;

pub struct Vm {
    pub lua: Lua,
    pub main: MainThread,
    /// The standard functions as they were before any script could replace them.
    pub stock: Stock,
    /// What `package.loaded` was at the start.
    pub loaded: Table,
    /// The standard libraries by name, and the names of the standard globals.
    pub libraries: BTreeMap<String, Table>,
    pub standard_globals: HashMap<String, Value>,
    /// The functions of each deployed script, oldest first.
    scripts: Vec<(String, Vec<(String, Function)>)>,
    /// The deployed functions, under each name by which they can be called.
    pub functions: HashMap<String, Function>,
    pub has_failed_at_boot: bool,
    variables: BTreeMap<String, String>,
}

pub struct Stock {
    pub pcall: Function,
    pub tostring: Function,
    pub require: Function,
    pub setupvalue: Function,
    pub upvaluejoin: Function,
}

pub fn fault(error: mlua::Error) -> Fault {
    match error {
        mlua::Error::MemoryError(_) => identity().limits.memory_fault(),
        mlua::Error::SyntaxError { message, .. } => Fault::failed(message),
        mlua::Error::RuntimeError(message) => {
            Fault::failed(message.split("\nstack traceback:").next().unwrap_or_default())
        }
        other => Fault::failed(other),
    }
}

/// The last resort, for a script that cannot be stopped or has kept all the memory.
pub fn restart(mut limit: Fault) -> ! {
    limit.message += ". The enclave starts again, with the globals of its last snapshot";
    donjon_workload::abort(limit)
}

impl Vm {
    pub fn new() -> mlua::Result<Self> {
        let (lua, main) = c::new_state();
        let globals = lua.globals();
        let debug: Table = globals.raw_get("debug")?;
        let (search, identity) = (lua.create_function(code::search)?, identity());
        let arguments = (search, identity.name.is_none(), identity.pin.is_some());
        lua.load(include_str!("sandbox.lua")).set_name("=donjon").call::<()>(arguments)?;
        let loaded: Table = globals.raw_get::<Table>("package")?.raw_get("loaded")?;
        c::debug::restrict(&lua, &debug, &loaded)?;
        Ok(Self {
            stock: Stock {
                pcall: globals.raw_get("pcall")?,
                tostring: globals.raw_get("tostring")?,
                require: globals.raw_get("require")?,
                setupvalue: debug.raw_get("setupvalue")?,
                upvaluejoin: debug.raw_get("upvaluejoin")?,
            },
            libraries: loaded.pairs().collect::<mlua::Result<_>>()?,
            standard_globals: globals.pairs().collect::<mlua::Result<_>>()?,
            scripts: Vec::new(),
            functions: HashMap::new(),
            has_failed_at_boot: false,
            variables: BTreeMap::new(),
            loaded,
            main,
            lua,
        })
    }

    /// Runs the one script among `files`, and ends the enclave.
    pub fn run(
        self,
        files: CodeFiles,
        variables: &[(String, String)],
        arguments: &[String],
    ) -> Fault {
        let [(name, text)] = scripts(&files).collect::<Vec<_>>()[..] else {
            return Fault::failed("a run takes one script");
        };
        FILES.lock().clone_from(&files);
        c::set_environment(variables.iter().map(|(name, value)| (name, value)));
        let start = || {
            let words = ["lua", name].into_iter().chain(arguments.iter().map(String::as_str));
            self.lua.globals().raw_set("arg", self.lua.create_table_from((-1..).zip(words))?)?;
            let error = program::call(&self.lua, code::compile(&self.lua, name, text)?, arguments)?;
            Ok(error.map(|text| text.as_bytes().to_vec()))
        };
        let _ = interrupt::watch::<()>(self.main, || {
            let error = start().unwrap_or_else(|error| Some(fault(error).message.into()));
            program::end(self.main, error)
        });
        unreachable!("the run has ended the enclave")
    }

    /// Does work that runs Lua code, within the limits. What it wrote is sealed on return.
    pub fn limited<T>(&self, work: impl FnOnce() -> Result<T, Fault>) -> Result<T, Fault> {
        let limits = &identity().limits;
        let result = match interrupt::watch(self.main, || watchdog::within_time(work)) {
            Ok(result) => result,
            Err(Limit::Time) => Err(watchdog::explain()),
            Err(Limit::Memory) => Err(limits.memory_fault()),
        };
        console::flush_all();
        let sealed = donjon_file_observer::seal_changes();
        if result.as_ref().is_err_and(|fault| *fault == limits.memory_fault()) {
            let collect = || watchdog::within_time(|| self.lua.gc_collect());
            let _ = interrupt::watch(self.main, collect);
            if heap::is_full(self.main) {
                restart(limits.memory_fault());
            }
        }
        sealed.and(result)
    }

    /// Runs each script among `files`. If one fails, the code that was there before stays.
    pub fn deploy(
        &mut self,
        files: CodeFiles,
        variables: Vec<(String, String)>,
    ) -> Result<(), Fault> {
        let mut environment = self.variables.clone();
        environment.extend(variables);
        c::set_environment(environment.iter());
        let files_before = FILES.lock().clone();
        for (name, bytes) in &files {
            // A module that an earlier script brought gives way to a script of its name.
            if let Code::Script(script) = Code::of(name) {
                FILES.lock().remove(&Code::Module(code::stem(script)).name());
            }
            FILES.lock().insert(name.clone(), bytes.clone());
        }
        let mut loaded_before = Vec::new();
        let deployed = self.limited(|| {
            for name in files.keys().filter_map(|name| self.module_of(name)) {
                loaded_before.push((name, self.loaded.raw_get::<Value>(name).map_err(fault)?));
                self.loaded.raw_set(name, mlua::Nil).map_err(fault)?;
            }
            scripts(&files)
                .map(|(name, text)| self.run_script(name, text))
                .collect::<Result<Vec<_>, _>>()
        });
        let deployed = deployed.inspect_err(|_| {
            *FILES.lock() = files_before;
            c::set_environment(self.variables.iter());
            let mut restore = loaded_before.into_iter().rev();
            let _ = self.limited(|| {
                restore.try_for_each(|(name, it)| self.loaded.raw_set(name, it)).map_err(fault)
            });
        })?;
        self.variables = environment;
        self.scripts.retain(|(older, _)| deployed.iter().all(|(newer, _)| newer != older));
        self.scripts.extend(deployed);
        self.functions.clear();
        for (script, functions) in &self.scripts {
            for (name, function) in functions {
                let names = [name.clone(), format!("{script}.{name}"), format!("{script}:{name}")];
                self.functions.extend(names.map(|name| (name, function.clone())));
            }
        }
        Ok(())
    }

    /// The entry in `package.loaded` that this file of a deployment replaces.
    fn module_of<'a>(&self, file: &'a str) -> Option<&'a str> {
        let name = match Code::of(file) {
            Code::Script(script) => code::stem(script),
            Code::Module(name) | Code::CModule(name) => name,
        };
        (!self.libraries.contains_key(name)).then_some(name)
    }

    fn run_script(
        &self,
        name: &str,
        text: &[u8],
    ) -> Result<(String, Vec<(String, Function)>), Fault> {
        let module = self.module_of(name);
        // Another script of the deployment may have required it.
        let mut returned: Value = self.loaded.raw_get(module).map_err(fault)?;
        if returned.is_nil() {
            let script = code::compile(&self.lua, name, text).map_err(fault)?;
            let arguments =
                vec![mlua::IntoLua::into_lua(code::stem(name), &self.lua).map_err(fault)?];
            let results = self.protected(&script, arguments.into())?;
            returned =
                results.map_err(|raised| self.describe(&raised))?.pop_front().unwrap_or_default();
            module.map_or(Ok(()), |it| self.loaded.raw_set(it, &returned)).map_err(fault)?;
        }
        let Value::Table(table) = returned else {
            return Err(Fault::failed(format!(
                "{name} returns no table; end it with `return {{ name = function(…) … end }}`"
            )));
        };
        let pairs = table.pairs::<Value, Value>().flatten();
        let functions = pairs.filter_map(|(key, value)| {
            Some((key.as_string()?.to_str().ok()?.to_string(), value.as_function()?.clone()))
        });
        Ok((code::stem(name).into(), functions.collect()))
    }
}

fn scripts(files: &CodeFiles) -> impl Iterator<Item = (&str, &[u8])> {
    let scripts = files.iter().filter(|(name, _)| matches!(Code::of(name), Code::Script(_)));
    scripts.map(|(name, text)| (name.as_str(), &text[..]))
}
