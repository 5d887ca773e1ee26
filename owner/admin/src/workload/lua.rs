//! A Lua script, and the modules that it requires.

use std::collections::BTreeSet;
use std::env;
use std::path::{Path, PathBuf};

use donjon_protocol::lua::{Code, module_name};
use donjon_protocol::text::Escaped;
use donjon_protocol::workload::Area;
use donjon_session::{Error, Result};

use super::{Workload, name_of, read};

const LUA_FOLDERS: [&str; 4] =
    ["/usr/local/share/lua/5.4", "/usr/local/lib/lua/5.4", "/usr/share/lua/5.4", "."];
const C_FOLDERS: [&str; 4] =
    ["/usr/local/lib/lua/5.4", "/usr/lib/x86_64-linux-gnu/lua/5.4", "/usr/lib/lua/5.4", "."];
/// The enclave has these.
const STANDARD: [&str; 10] =
    ["_G", "coroutine", "debug", "io", "math", "os", "package", "string", "table", "utf8"];

/// Where modules are sought on this machine: where `lua5.4` looks, and beside the script.
#[derive(Clone)]
pub struct Search {
    lua: Vec<String>,
    c: Vec<String>,
    limit: u64,
}

impl Search {
    fn new(script: &Path, c_modules: bool, limit: u64) -> Self {
        let folder = script.parent().filter(|it| *it != Path::new("")).unwrap_or(Path::new("."));
        let folder = folder.to_string_lossy();
        let lua = templates(&folder, "LUA_PATH", &LUA_FOLDERS, &["?.lua", "?/init.lua"]);
        let c = c_modules.then(|| templates(&folder, "LUA_CPATH", &C_FOLDERS, &["?.so"]));
        Self { lua, c: c.unwrap_or_default(), limit }
    }

    /// Gives the module's name in a workload, and its file. No `name` can lead to a file that is
    /// not a module.
    fn find(&self, name: &str) -> Option<(String, PathBuf)> {
        let name = &module_name(name.as_bytes()).filter(|name| !STANDARD.contains(&&**name))?;
        let file = |templates: &[String], name: &str| {
            let paths = templates.iter().map(|it| it.replace('?', &name.replace('.', "/")));
            paths.map(PathBuf::from).find(|path| path.is_file())
        };
        let c_module = |name| Some((Code::CModule(name).name(), file(&self.c, name)?));
        let module = file(&self.lua, name).map(|path| (Code::Module(name).name(), path));
        module.or_else(|| c_module(name)).or_else(|| c_module(name.split('.').next()?))
    }

    /// What a running script has asked for.
    pub fn supply(&self, name: &str) -> Result<Option<(String, Vec<u8>)>> {
        self.find(name).map(|(name, path)| Ok((name, read(&path, self.limit)?))).transpose()
    }

    /// The Lua modules whose names are `prefix`, which ends in a dot, and one more word.
    fn names_under(&self, prefix: &str) -> Vec<String> {
        let Some(package) = module_name(&prefix.as_bytes()[..prefix.len() - 1]) else {
            return Vec::new();
        };
        let starts = self.lua.iter().filter_map(|template| Some(template.split_once('?')?.0));
        let folders = starts.map(|start| format!("{start}{}", package.replace('.', "/")));
        let entries = folders.flat_map(std::fs::read_dir).flatten().flatten();
        let stems = entries.filter_map(|it| Some(it.path().file_stem()?.to_str()?.to_owned()));
        stems.map(|stem| format!("{package}.{stem}")).collect()
    }
}

/// The templates of a search path. Only those that end as a module's file does are kept, so that no
/// name leads to any other file.
fn templates(beside: &str, variable: &str, folders: &[&str], forms: &[&str]) -> Vec<String> {
    let within = |folder: &str| forms.iter().map(|form| format!("{folder}/{form}")).collect();
    let folders = [beside].into_iter().chain(folders.iter().copied());
    let default = folders.flat_map::<Vec<_>, _>(within).collect::<Vec<_>>().join(";");
    let given = env::var(format!("{variable}_5_4")).or_else(|_| env::var(variable));
    let path = given.unwrap_or(";;".into()).replacen(";;", &format!(";{default};"), 1);
    let ending = forms[0].trim_start_matches('?');
    let path = path.split(';').filter(|template| template.ends_with(ending));
    path.map(Into::into).chain(within(beside)).collect()
}

/// Each string that directly follows the word `require`, even in a comment: `require "a"`,
/// `require("a")`, `pcall(require, "a")`.
pub fn required_names(source: &[u8]) -> Vec<String> {
    let source = String::from_utf8_lossy(source);
    let names = source.split("require").skip(1).filter_map(|rest| {
        let rest = rest.trim_start().trim_start_matches(['(', ',']).trim_start();
        let quotes = [("\"", "\""), ("'", "'"), ("[[", "]]")];
        quotes.iter().find_map(|(open, close)| Some(rest.strip_prefix(open)?.split_once(close)?.0))
    });
    names.map(Into::into).collect()
}

impl Workload {
    /// Adds a script with the modules that its text names, and theirs. A name that ends in a dot,
    /// as in `require("plugins." .. name)`, stands for all in that folder.
    pub fn add_script(&mut self, path: &Path, limit: u64) -> Result<()> {
        let (search, text) = (Search::new(path, self.c_modules, limit), read(path, limit)?);
        let name = name_of(path);
        if name.contains(':') {
            return Err(Error::Input(format!(
                "rename {}: a script's name has no colon",
                Escaped(&name)
            )));
        }
        let (mut wanted, mut seen) = (required_names(&text), BTreeSet::new());
        self.insert(Area::Code, &name, text)?;
        while let Some(name) = wanted.pop() {
            if !seen.insert(name.clone()) {
                continue;
            } else if name.ends_with(['.', '/']) {
                wanted.extend(search.names_under(&name));
            } else if let Some((name, path)) = search.find(&name) {
                let bytes = read(&path, limit)?;
                match Code::of(&name) {
                    Code::CModule(_) => self.add_needs_of(&path, limit)?,
                    _ => wanted.extend(required_names(&bytes)),
                }
                self.insert(Area::Code, &name, bytes)?;
            }
        }
        self.search = Some(search);
        Ok(())
    }

    /// Adds the modules that a run asked for by computed names, as far as this machine has them.
    pub fn add_supplied<'a>(&mut self, names: impl Iterator<Item = &'a String>) -> Result<()> {
        let Some(search) = self.search.clone() else { return Ok(()) };
        for name in names {
            if let Code::Module(module) | Code::CModule(module) = Code::of(name)
                && !self.code.contains_key(name)
                && let Some((name, bytes)) = search.supply(module)?
            {
                self.insert(Area::Code, &name, bytes)?;
            }
        }
        Ok(())
    }
}
