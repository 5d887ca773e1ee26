//! The emulator's arguments as `erlexec` has made them, and what Donjon changes in them.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use donjon_protocol::fault::Fault;

use crate::{AGENT, boot, member};

/// Each flag that names a node, with the host that is added to a name without one.
pub const DEFAULT_HOSTS: [(&str, &str); 2] =
    [("-sname", "@localhost"), ("-name", "@localhost.localdomain")];
const AGENT_MODULES: [&str; 5] =
    ["donjon_agent", "donjon_cbor", "donjon_code", "donjon_health", "donjon_shell"];
const LOOPBACK: &str = "donjon_loopback";

pub struct EmulatorArguments {
    /// The emulator's own, up to the first `--`.
    emulator: Vec<OsString>,
    init: Vec<OsString>,
    /// From `-extra` on.
    plain: Vec<OsString>,
}

impl EmulatorArguments {
    pub fn new(mut emulator: Vec<OsString>) -> Self {
        let end = emulator.iter().position(|it| it == "--").map_or(emulator.len(), |at| at + 1);
        let mut init = emulator.split_off(end);
        let plain = init.split_off(init.iter().position(|it| it == "-extra").unwrap_or(init.len()));
        Self { emulator, init, plain }
    }

    pub fn into_words(self) -> Vec<OsString> {
        [self.emulator, self.init, self.plain].concat()
    }

    fn value(&self, flag: &str) -> Option<&Path> {
        self.init.iter().skip_while(|word| *word != flag).nth(1).map(Path::new)
    }

    /// The boot script's path without its extension, found as `init` finds it.
    pub fn boot_script(&self) -> Option<PathBuf> {
        let name = self.value("-boot").unwrap_or(Path::new("start"));
        let in_bin = name.strip_prefix("$ROOT").unwrap_or(name);
        match Path::new(&[name.as_os_str(), "boot".as_ref()].join(".".as_ref())).exists() {
            true => std::path::absolute(name).ok(),
            false => Some(self.value("-root")?.join("bin").join(in_bin)),
        }
    }

    /// Removes a flag with its values, wherever it stands.
    fn remove(&mut self, flag: &str) {
        let mut is_removed = false;
        self.init.retain(|word| {
            if word.as_bytes().starts_with(b"-") {
                is_removed = word == flag;
            }
            !is_removed
        });
    }

    /// Adapts them for the workload's main emulator. `member` is the node's name in its cluster.
    pub fn adapt(&mut self, member: Option<&str>, takes_calls: bool) -> Result<(), Fault> {
        let script = self.boot_script().ok_or(Fault::failed("the emulator has no -root"))?;
        let (mut added, mut modules) = (vec!["-boot", boot::BOOT], vec![LOOPBACK]);
        match takes_calls {
            // The agent starts before the release's own `-s` and `-eval`, which could delay it.
            true => added.extend(["-s", "donjon_agent"]),
            false => added.extend(["-pa", AGENT]),
        }
        modules.extend(AGENT_MODULES.iter().filter(|_| takes_calls));
        // Mnesia's files belong to a node name, which must not change with the OTP or the machine.
        for (flag, host) in DEFAULT_HOSTS {
            let name = self.init.iter_mut().skip_while(|word| *word != flag).nth(1);
            name.into_iter()
                .filter(|it| !it.as_bytes().contains(&b'@'))
                .for_each(|it| it.push(host));
        }
        if let Some(node) = member {
            member::REPLACED.iter().for_each(|flag| self.remove(flag));
            added.extend(member::flags(node));
            modules.push(member::CARRIER);
        }
        boot::rewrite(&script, &modules, Some(LOOPBACK))?;
        self.remove("-boot");
        self.init.splice(..0, added.into_iter().map(Into::into));
        Ok(())
    }
}
