//! The work of the scripts that relx writes for `rebar3 tar`.

use std::fs;
use std::path::Path;

use donjon_protocol::fault::Fault;
use donjon_protocol::text::Escaped;

use super::{ReleaseFolder, add_config, missing, read, set_mode, unknown_command};
use crate::CommandBuilder;
use crate::flags::substitute;
use crate::unsupported::NO_DISTRIBUTION;

impl ReleaseFolder {
    pub(super) fn start_as_relx(
        &self,
        command: &mut CommandBuilder,
        arguments: &[String],
    ) -> Result<(), Fault> {
        command.root = self.root.clone();
        if let Some(path) = self.relx_file(command, "vm.args", "VMARGS_PATH")? {
            command.add_args_file(&path)?;
        }
        if let Some(path) = self.relx_file(command, "sys.config", "RELX_CONFIG_PATH")? {
            add_config(command, &path)?;
        }
        let boot = if self.has(&format!("{}.boot", self.name)) { &self.name } else { "start" };
        command.add(&["-boot", &self.path(boot)]);
        let libraries = format!("{}/lib", self.otp());
        command.add(&["-boot_var", "SYSTEM_LIB_DIR", &libraries]);
        command.add(&["-boot_var", "ERTS_LIB_DIR", &libraries]);

        // Only the extended script, which comes with this file, has commands, hooks and a mode.
        if Path::new(&self.root).join("bin/install_upgrade.escript").exists() {
            if let Some(name) = arguments.first().filter(|name| *name != "foreground") {
                return Err(unknown_command(name, "only `foreground`"));
            }
            set_mode(command, "CODE_LOADING_MODE");
            self.ignore_hooks(command);
            if command.variable("ERL_DIST_PORT").is_some() {
                command.ignore("ERL_DIST_PORT", NO_DISTRIBUTION);
            }
        }
        command.extra.extend_from_slice(arguments);
        Ok(())
    }

    /// Finds `vm.args` or `sys.config`, and makes it from its template if it has one.
    fn relx_file(
        &self,
        command: &CommandBuilder,
        name: &str,
        variable: &str,
    ) -> Result<Option<String>, Fault> {
        let exists = |path: &str| Path::new(path).exists();
        let (chosen, at_top) = (command.variable(variable), format!("{}/{name}", self.root));
        let path = match &chosen {
            Some(path) if exists(path) || exists(&format!("{path}.src")) => path.clone(),
            // The script runs in the release's folder.
            Some(path) => Path::new(&self.root).join(path).display().to_string(),
            None if exists(&at_top) => at_top,
            None => self.path(name),
        };
        let template = match format!("{path}.src") {
            template if exists(&template) => template,
            _ if !exists(&path) => {
                return chosen.map_or(Ok(None), |it| Err(missing(variable, &it)));
            }
            _ if command.variable("RELX_REPLACE_OS_VARS").is_some() => path.clone(),
            _ => return Ok(Some(path)),
        };
        // The variables' values must not be sealed, so the result stays out of the data folder.
        let path = if path.starts_with(&self.root) { path } else { self.path(name) };
        fs::write(&path, substitute(&read(&template)?, &command.variables))
            .map_err(Fault::limit)?;
        Ok(Some(path))
    }

    /// The script lists them in lines such as `PRE_START_HOOKS="hooks/a hooks/b"`.
    fn ignore_hooks(&self, command: &mut CommandBuilder) {
        let script = read(&format!("{}/bin/{}", self.root, self.name)).unwrap_or_default();
        for (phase, hooks) in script.lines().filter_map(|line| line.split_once("_HOOKS=\"")) {
            let phase = phase.to_ascii_lowercase();
            for hook in hooks.trim_end_matches('"').split_whitespace() {
                let hook = format!("the {} hook {}", Escaped(&phase), Escaped(hook));
                command.ignore(&hook, "there is no shell");
            }
        }
    }
}
