//! The files of code in a deployment.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use donjon_core::Deployment;
use donjon_protocol::fault::Fault;
use donjon_protocol::text::Escaped;
use donjon_protocol::workload::Area;
use donjon_workload::workspace;

/// The paths of a deployment's code, without its release and its include files.
pub fn modules(deployment: &Deployment) -> Vec<String> {
    let names = deployment.contents.code.keys();
    let names = names.filter(|name| !name.contains('/') && !has_extension(name, "hrl"));
    names.map(|name| format!("{}/{name}", workspace::area(deployment.id, Area::Code))).collect()
}

/// Returns the start of the file if it is an escript, and `None` if it is a module.
pub fn escript_header(file: &str) -> Result<Option<String>, Fault> {
    let mut start = Vec::new();
    let read = File::open(file).and_then(|file| file.take(4096).read_to_end(&mut start));
    read.map_err(workspace::fault)?;
    let is_module = has_extension(file, "erl") || has_extension(file, "beam");
    Ok((start.starts_with(b"#!") || !is_module).then(|| String::from_utf8_lossy(&start).into()))
}

fn has_extension(file: &str, extension: &str) -> bool {
    Path::new(file).extension().is_some_and(|found| found.eq_ignore_ascii_case(extension))
}

/// Fails if the folder holds anything that OTP could run. OTP looks for modules, applications and
/// start-up files in its working directory and its home.
pub fn check_none_in(folder: &str) -> Result<(), Fault> {
    for entry in std::fs::read_dir(folder).map_err(Fault::host)? {
        let name = entry.map_err(Fault::host)?.file_name().to_string_lossy().into_owned();
        let is_code = [".beam", ".app", ".erlang"].iter().any(|ending| name.ends_with(ending))
            || name == ".config"
                && std::fs::exists(format!("{folder}/.config/erlang/.erlang")).unwrap_or(true);
        if is_code {
            return Err(Fault::refused(format!(
                "the state has lived under older microcode, and OTP could run `{}` in {folder}, \
                 which the pin does not cover",
                Escaped(&name)
            )));
        }
    }
    Ok(())
}
