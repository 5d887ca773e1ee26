//! Starts a release the way that its own script would: rebar3's or Mix's.

use std::fs;
use std::path::Path;

use donjon_protocol::fault::Fault;

use crate::flags::{substitute, words};
use crate::{AGENT, Command, OTP, Variables};

struct Release {
    root: String,
    /// `releases/VERSION`
    folder: String,
    name: String,
}

impl Command {
    /// Also writes `sys.config` from `sys.config.src`.
    pub fn release(root: &str, mut variables: Variables) -> Result<Self, Fault> {
        let versions = read(&format!("{root}/releases/start_erl.data"))?;
        let version = versions.split_whitespace().nth(1).unwrap_or_default();
        let folder = format!("{root}/releases/{version}");
        let name = stem_of(&folder, ".rel").ok_or(Fault::failed("the release has no .rel file"))?;
        for (variable, value) in
            [("ROOT", root), ("NAME", &name), ("VSN", version), ("TMP", "/tmp")]
        {
            variables.entry(format!("RELEASE_{variable}")).or_insert(value.into());
        }
        let release = Release { root: root.into(), folder, name };

        let mut command = Self::new(variables)?;
        // Embedded mode loads nothing on demand. This comes first, so that nothing can hold it up.
        let load = |name| format!("{{module, _}} = code:load_abs(\"{AGENT}/donjon_{name}\"), ");
        let start = [load("cbor"), load("code"), load("shell"), load("agent")].concat()
            + "donjon_agent:start()";
        command.add(&["-eval", &start]);
        match release.has("elixir") {
            true => release.start_as_mix(&mut command)?,
            false => release.start_as_rebar3(&mut command)?,
        }
        let boot = if release.has("start.boot") { "start" } else { &release.name };
        command.add(&["-boot", &release.path(boot)]);
        if release.has("sys.config") {
            command.add(&["-config", &release.path("sys")]);
        }
        Ok(command)
    }
}

impl Release {
    fn path(&self, file: &str) -> String {
        format!("{}/{file}", self.folder)
    }

    fn has(&self, file: &str) -> bool {
        Path::new(&self.path(file)).exists()
    }

    /// The root whose `lib` has OTP's own applications.
    fn otp(&self) -> &str {
        let mut applications = fs::read_dir(format!("{}/lib", self.root)).into_iter().flatten();
        let is_kernel =
            |entry: fs::DirEntry| entry.file_name().as_encoded_bytes().starts_with(b"kernel-");
        if applications.any(|entry| entry.is_ok_and(is_kernel)) { &self.root } else { OTP }
    }

    fn start_as_rebar3(&self, command: &mut Command) -> Result<(), Fault> {
        for file in ["vm.args", "sys.config"] {
            let source = match format!("{file}.src") {
                source if self.has(&source) => source,
                _ if self.has(file) && command.variables.contains_key("RELX_REPLACE_OS_VARS") => {
                    file.into()
                }
                _ => continue,
            };
            let text = substitute(&read(&self.path(&source))?, &command.variables);
            fs::write(self.path(file), text).map_err(Fault::limit)?;
        }
        self.add_vm_args(command)?;
        command.root = self.root.clone();
        let libraries = format!("{}/lib", self.otp());
        command.add(&["-boot_var", "SYSTEM_LIB_DIR", &libraries]);
        command.add(&["-boot_var", "ERTS_LIB_DIR", &libraries]);
        // Only the extended start script, which comes with this file, asks for embedded mode.
        if Path::new(&self.root).join("bin/install_upgrade.escript").exists() {
            set_mode(command, "CODE_LOADING_MODE");
        }
        Ok(())
    }

    fn start_as_mix(&self, command: &mut Command) -> Result<(), Fault> {
        let defaults = [
            ("COMMAND", "start"),
            ("DISTRIBUTION", "sname"),
            ("NODE", &self.name),
            ("SYS_CONFIG", &self.path("sys")),
        ];
        for (variable, value) in defaults {
            command.variables.entry(format!("RELEASE_{variable}")).or_insert(value.into());
        }
        command.add_from_variable("ELIXIR_ERL_OPTIONS")?;
        self.add_vm_args(command)?;
        let flag = format!("-{}", command.variables["RELEASE_DISTRIBUTION"]);
        if flag != "-none" && !command.has("-sname") && !command.has("-name") {
            command.add(&[&flag, &command.variables["RELEASE_NODE"].clone()]);
        }
        command.root = self.otp().into();
        command.add(&["-boot_var", "RELEASE_LIB", &format!("{}/lib", self.root)]);
        command.add(&["-s", "elixir", "start_cli"]);
        command.extra.extend(["--no-halt".into(), "--".into()]);
        set_mode(command, "RELEASE_MODE");
        Ok(())
    }

    fn add_vm_args(&self, command: &mut Command) -> Result<(), Fault> {
        if self.has("vm.args") {
            command.add_flags(words(&read(&self.path("vm.args"))?)?)?;
        }
        Ok(())
    }
}

fn set_mode(command: &mut Command, variable: &str) {
    if !command.has("-mode") {
        let mode = command.variables.get(variable).map_or("embedded".into(), String::clone);
        command.add(&["-mode", &mode]);
    }
}

fn stem_of(folder: &str, extension: &str) -> Option<String> {
    let names = fs::read_dir(folder).ok()?.flatten().flat_map(|it| it.file_name().into_string());
    names.filter_map(|name| Some(name.strip_suffix(extension)?.to_owned())).min()
}

fn read(path: &str) -> Result<String, Fault> {
    fs::read_to_string(path).map_err(|error| {
        let name = path.rsplit('/').next().unwrap_or(path);
        Fault::failed(format!("cannot read the release's {name}: {error}"))
    })
}
