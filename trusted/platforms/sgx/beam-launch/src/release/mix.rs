//! The work of the script that `mix release` writes.

use std::fs;
use std::path::Path;

use donjon_protocol::fault::Fault;
use donjon_protocol::text::Escaped;

use super::{ReleaseFolder, add_config, missing, read, set_default, set_mode, unknown_command};
use crate::CommandBuilder;

impl ReleaseFolder {
    pub(super) fn start_as_mix(
        &self,
        command: &mut CommandBuilder,
        arguments: &[String],
    ) -> Result<(), Fault> {
        let name = arguments.first().map_or("start", String::as_str);
        command.variables.insert("RELEASE_COMMAND".into(), name.into());
        self.set_mix_defaults(command);
        command.add_from_variable("ELIXIR_ERL_OPTIONS")?;
        match command.variables["RELEASE_VM_ARGS"].clone() {
            path if Path::new(&path).exists() => command.add_args_file(&path)?,
            path => return Err(missing("RELEASE_VM_ARGS", &path)),
        }
        let boot_script = match (name, arguments) {
            ("start", _) => {
                name_node(command)?;
                set_mode(command, "RELEASE_MODE");
                command.extra.extend(["--no-halt".into(), "--".into()]);
                "RELEASE_BOOT_SCRIPT"
            }
            ("eval", [_, expression, rest @ ..]) => {
                command.extra.extend(["--eval".into(), expression.clone(), "--".into()]);
                command.extra.extend_from_slice(rest);
                "RELEASE_BOOT_SCRIPT_CLEAN"
            }
            ("eval", _) => return Err(Fault::failed("`eval` needs an expression after it")),
            _ => return Err(unknown_command(name, "`start` and `eval`")),
        };
        match command.variables[boot_script].clone() {
            stem if self.has(&format!("{stem}.boot")) => command.add(&["-boot", &self.path(&stem)]),
            stem => return Err(missing(boot_script, &format!("{stem}.boot"))),
        }
        self.add_mix_config(command)?;
        if let Some(cookie) = command.variable("RELEASE_COOKIE")
            && !command.has("-setcookie")
        {
            command.add(&["-setcookie", &cookie]);
        }
        command.root = self.otp().into();
        command.add(&["-boot_var", "RELEASE_LIB", &format!("{}/lib", self.root)]);
        command.add(&["-s", "elixir", "start_cli"]);

        let is_command = |line: &str| !line.is_empty() && !line.starts_with('#');
        if read(&self.path("env.sh")).is_ok_and(|it| it.lines().map(str::trim).any(is_command)) {
            command.ignore("env.sh", "there is no shell; set its variables with --env");
        }
        Ok(())
    }

    fn set_mix_defaults(&self, command: &mut CommandBuilder) {
        let cookie = read(&format!("{}/releases/COOKIE", self.root)).unwrap_or_default();
        let defaults = [
            ("BOOT_SCRIPT", "start"),
            ("BOOT_SCRIPT_CLEAN", "start_clean"),
            ("COOKIE", cookie.trim_end()),
            ("DISTRIBUTION", "sname"),
            ("MODE", "embedded"),
            ("NODE", &self.name),
            ("SYS_CONFIG", &self.path("sys")),
            ("VM_ARGS", &self.path("vm.args")),
        ];
        for (variable, value) in defaults {
            set_default(&mut command.variables, &format!("RELEASE_{variable}"), value);
        }
    }

    fn add_mix_config(&self, command: &mut CommandBuilder) -> Result<(), Fault> {
        let mut path = format!("{}.config", command.variables["RELEASE_SYS_CONFIG"]);
        let config = fs::read(&path).map_err(|_| missing("RELEASE_SYS_CONFIG", &path))?;
        // Such a release rewrites the file, and one that came with `--file` is read-only.
        if String::from_utf8_lossy(&config).contains("RUNTIME_CONFIG=true") {
            let copy = self.path("sys.runtime");
            path = format!("{copy}.config");
            fs::write(&path, config).map_err(Fault::limit)?;
            command.variables.insert("RELEASE_SYS_CONFIG".into(), copy);
        }
        add_config(command, &path)
    }
}

fn name_node(command: &mut CommandBuilder) -> Result<(), Fault> {
    match command.variables["RELEASE_DISTRIBUTION"].as_str() {
        "none" => {}
        "sname" | "name" if command.has("-sname") || command.has("-name") => {}
        kind @ ("sname" | "name") => {
            command.add(&[&format!("-{kind}"), &command.variables["RELEASE_NODE"].clone()]);
        }
        other => {
            let other = Escaped(other);
            return Err(Fault::failed(format!(
                "RELEASE_DISTRIBUTION is `{other}`, and must be sname, name or none"
            )));
        }
    }
    Ok(())
}
