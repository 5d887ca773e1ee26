//! Adds instructions to a boot script, `{script, Name, [{preLoaded, …} | …]}` as a binary term.

use std::fs;
use std::path::Path;

use donjon_protocol::fault::Fault;
use donjon_protocol::value::Value;

use crate::AGENT;

/// Where the changed script lies, without its extension.
pub const BOOT: &str = "/work/agent/start";
const LIST: u8 = 108;
const PAIR: [u8; 2] = [104, 2];

/// Writes [`BOOT`]: a copy of the script at `path` that also loads Donjon's `modules`, since
/// embedded mode loads nothing on demand. The copy calls `start/0` in the module `started` before
/// the kernel application starts.
pub fn rewrite(path: &Path, modules: &[&str], started: Option<&str>) -> Result<(), Fault> {
    let mut path = path.as_os_str().to_owned();
    path.push(".boot");
    let script = fs::read(&path).map_err(|error| {
        Fault::failed(format!("cannot read the boot script {}: {error}", path.display()))
    })?;
    let script = extend(&script, modules, started);
    let script = script.ok_or(Fault::failed("the boot script is not one that systools made"))?;
    fs::write(format!("{BOOT}.boot"), script).map_err(Fault::limit)
}

pub fn extend(script: &[u8], modules: &[&str], started: Option<&str>) -> Option<Vec<u8>> {
    let first = instruction_before(script, find(script, b"preLoaded")?)?;
    let (head, [LIST, length @ ..]) = script[..first].split_last_chunk::<5>()? else { return None };

    let folder = Value::List(AGENT.bytes().map(|byte| i64::from(byte).into()).collect());
    let modules = Value::List(modules.iter().map(|name| atom(name)).collect());
    let load = [instruction("path", Value::List(vec![folder])), instruction("primLoad", modules)];
    let (middle, start) = match started {
        None => (first, Vec::new()),
        Some(module) => {
            let progress = find(script, b"init_kernel_started")?;
            let progress = script[..progress].windows(8).rposition(|it| it == b"progress")?;
            let call = Value::Tuple(vec![atom(module), atom("start"), Value::List(Vec::new())]);
            (instruction_before(script, progress)?, instruction("apply", call))
        }
    };
    let added = load.len() as u32 + u32::from(started.is_some());
    let length = u32::from_be_bytes(*length).checked_add(added)?.to_be_bytes();
    let (early, late) = (script.get(first..middle)?, &script[middle..]);
    Some([head, &[LIST], &length, &load.concat(), early, &start, late].concat())
}

fn find(script: &[u8], name: &[u8]) -> Option<usize> {
    script.windows(name.len()).position(|bytes| bytes == name)
}

/// The start of the pair whose first atom has its name at `name`. An atom's header has two or
/// three bytes.
fn instruction_before(script: &[u8], name: usize) -> Option<usize> {
    (name.checked_sub(5)?..name - 3).find(|at| script[*at..].starts_with(&PAIR))
}

fn atom(name: &str) -> Value {
    Value::Atom(name.into())
}

fn instruction(name: &str, argument: Value) -> Vec<u8> {
    donjon_erlang_terms::encode(&Value::Tuple(vec![atom(name), argument])).split_off(1)
}
