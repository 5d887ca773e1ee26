//! Starts a release the way that its own script would: rebar3's or Mix's.

mod mix;
mod relx;

use std::fs;
use std::path::Path;

use donjon_beam_launch::{AGENT, OTP};
use donjon_protocol::fault::Fault;
use donjon_protocol::text::Escaped;

use crate::flags::mentions;
use crate::{CommandBuilder, Variables};

pub(crate) struct ReleaseFolder {
    root: String,
    /// `releases/VERSION`
    folder: String,
    name: String,
}

impl CommandBuilder {
    /// The arguments of [`Self::finish`] are then those of the release's script.
    pub fn release(root: &str, variables: Variables) -> Result<Self, Fault> {
        let mut command = Self::new(variables)?;
        let release = ReleaseFolder::find(root, &mut command.variables)?;
        // Embedded mode loads nothing on demand. The agent starts first, so that nothing can delay
        // it.
        let load = |name| format!("{{module, _}} = code:load_abs(\"{AGENT}/donjon_{name}\"), ");
        let start = [load("cbor"), load("code"), load("health"), load("shell"), load("agent")]
            .concat()
            + "donjon_agent:start()";
        command.add(&["-eval", &start]);
        command.release = Some(release);
        Ok(command)
    }
}

impl ReleaseFolder {
    fn find(root: &str, variables: &mut Variables) -> Result<Self, Fault> {
        let versions = read(&format!("{root}/releases/start_erl.data"))?;
        let mut version = versions.split_whitespace().nth(1).unwrap_or_default().to_owned();
        let folder_of = |version: &str| format!("{root}/releases/{version}");
        // Only Mix's script reads this variable.
        if let Some(chosen) = variables.get("RELEASE_VSN").filter(|it| !it.is_empty())
            && Path::new(&folder_of(&version)).join("elixir").exists()
        {
            version = chosen.clone();
            if !Path::new(&folder_of(chosen)).exists() {
                let chosen = Escaped(chosen);
                return Err(Fault::failed(format!("RELEASE_VSN: there is no version {chosen}")));
            }
        }
        let folder = folder_of(&version);
        let name = stem_of(&folder, ".rel").ok_or(Fault::failed("the release has no .rel file"))?;
        for (variable, value) in
            [("ROOT", root), ("NAME", &name), ("VSN", &version), ("TMP", "/tmp")]
        {
            set_default(variables, &format!("RELEASE_{variable}"), value);
        }
        Ok(Self { root: root.into(), folder, name })
    }

    /// Adds what the release's script would, if it were given `arguments`.
    pub(crate) fn start(
        &self,
        command: &mut CommandBuilder,
        arguments: &[String],
    ) -> Result<(), Fault> {
        match self.has("elixir") {
            true => self.start_as_mix(command, arguments)?,
            false => self.start_as_relx(command, arguments)?,
        }
        if mentions(&read(&self.path(&format!("{}.rel", self.name)))?, "os_mon") {
            command.notices.push(
                "os_mon runs without memsup, cpu_sup and disksup on sgx: \
                 they need programs, and none can be started"
                    .into(),
            );
        }
        Ok(())
    }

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
}

fn add_config(command: &mut CommandBuilder, path: &str) -> Result<(), Fault> {
    if mentions(&read(path)?, "inetrc") {
        command.ignore("`inetrc` in sys.config", "name that file in ERL_INETRC instead");
    }
    command.add(&["-config", path]);
    Ok(())
}

fn set_default(variables: &mut Variables, name: &str, value: &str) {
    if variables.get(name).is_none_or(String::is_empty) {
        variables.insert(name.into(), value.into());
    }
}

fn set_mode(command: &mut CommandBuilder, variable: &str) {
    if !command.has("-mode") {
        command.add(&["-mode", &command.variable(variable).unwrap_or("embedded".into())]);
    }
}

fn missing(variable: &str, path: &str) -> Fault {
    let path = Escaped(path);
    Fault::failed(format!(
        "{variable} names {path}, which is not there; put it in the release, or send it with --file"
    ))
}

fn unknown_command(name: &str, known: &str) -> Fault {
    let name = Escaped(name);
    Fault::failed(format!(
        "the release's command `{name}` cannot run on sgx, where its script is not run; \
         this release takes {known}"
    ))
}

fn stem_of(folder: &str, extension: &str) -> Option<String> {
    let names = fs::read_dir(folder).ok()?.flatten().flat_map(|it| it.file_name().into_string());
    names.filter_map(|name| Some(name.strip_suffix(extension)?.to_owned())).min()
}

fn read(path: &str) -> Result<String, Fault> {
    fs::read(path).map(|bytes| String::from_utf8_lossy(&bytes).into()).map_err(|error| {
        let name = Escaped(path.rsplit('/').next().unwrap_or(path));
        Fault::failed(format!("cannot read the release's {name}: {error}"))
    })
}
