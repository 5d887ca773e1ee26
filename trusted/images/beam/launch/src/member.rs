//! What changes in the start of a node that is a member of a cluster.

use std::fs;

use donjon_protocol::fault::Fault;
use donjon_protocol::value::Value;

use crate::{AGENT, Command, term};

const BOOT: &str = "/work/member";
const LIST: u8 = 108;

impl Command {
    /// Gives the node its name, whatever the release says, and the cluster's own distribution.
    pub(crate) fn join(&mut self, node: &str) -> Result<(), Fault> {
        ["-sname", "-name", "-setcookie"].into_iter().for_each(|flag| drop(self.take(flag)));
        let is_long = node.split_once('@').is_some_and(|(_, host)| host.contains('.'));
        self.add(&[if is_long { "-name" } else { "-sname" }, node]);
        // The cookie opens nothing: no connection gets as far as it without a member's key.
        self.add(&["-proto_dist", "donjon", "-no_epmd", "-setcookie", "unused"]);

        let script = fs::read(self.take("-boot").unwrap_or_default() + ".boot").ok();
        let script = script.as_deref().and_then(load_first);
        let script =
            script.ok_or(Fault::failed("the boot script is not one that systools made"))?;
        fs::write(format!("{BOOT}.boot"), script).map_err(Fault::limit)?;
        self.add(&["-boot", BOOT]);
        Ok(())
    }
}

/// The kernel needs our module, and in embedded mode loads only what the script names. So this
/// puts two instructions before those of `{script, Name, [{preLoaded, …} | …]}`.
fn load_first(script: &[u8]) -> Option<Vec<u8>> {
    let atom = script.windows(9).position(|bytes| bytes == b"preLoaded")?;
    // Back over the atom's header, which has two or three bytes, and the pair's.
    let first = (atom.checked_sub(5)?..atom - 3).find(|at| script[*at..].starts_with(&[104, 2]))?;
    let (before, rest) = script.split_at(first);
    let (before, [LIST, length @ ..]) = before.split_last_chunk::<5>()? else { return None };

    let instruction = |name: &str, list| {
        term::encode(&Value::Tuple(vec![Value::Atom(name.into()), Value::List(list)])).split_off(1)
    };
    let folder = Value::List(AGENT.bytes().map(|byte| i64::from(byte).into()).collect());
    let modules = [Value::Atom("donjon_dist".into())];
    let length = u32::from_be_bytes(*length).checked_add(2)?.to_be_bytes();
    let (path, load) = (instruction("path", vec![folder]), instruction("primLoad", modules.into()));
    Some([before, &[LIST], &length, &path, &load, rest].concat())
}
