//! The command that starts an Erlang workload: a release's own script, or OTP's programs.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use donjon_beam_driver::{EmulatorLaunch, NodeProgram, escript_header, modules};
use donjon_beam_launch::OTP;
use donjon_protocol::fault::Fault;
use donjon_protocol::workload::Area;
use donjon_workload::workspace;

use super::emulator::{EmulatorRole, conceal};
use super::files::read_whole;

/// These find the rest of ERTS from where they really lie, so a link would mislead them.
const SELF_LOCATING: [&str; 3] = ["erl", "dyn_erl", "escript"];

fn erts() -> Result<PathBuf, Fault> {
    let erts = entry_of(Path::new(OTP), |name| name.starts_with("erts-"));
    erts.ok_or(Fault::failed("the bundle has no ERTS"))
}

fn has_otp(root: &Path) -> bool {
    entry_of(&root.join("lib"), |it| it.starts_with("kernel-")).is_some()
}

/// Returns the folder that the release runs from. It is sealed unless this is a run, which keeps
/// nothing, or a pinned release, which starts from the pinned files each time.
pub fn install(id: u64, proven: &[u64]) -> Result<String, Fault> {
    let (identity, mut root) =
        (donjon_workload::identity(), PathBuf::from(workspace::area(id, Area::Release)));
    let failed =
        |error| Fault::failed(format!("the release cannot be put into its folder: {error}"));
    if identity.name.is_some() && identity.pin.is_none() {
        super::release::install(id, &root, !proven.contains(&id)).map_err(failed)?;
        super::release::forget_all_but(proven)
            .and_then(|()| fs::remove_dir_all(&root))
            .map_err(failed)?;
        root = super::release::root();
    }
    if has_otp(&root) {
        restore_erts(&erts()?, &root).map_err(failed)?;
    }
    Ok(root.to_string_lossy().into())
}

pub fn command(launch: EmulatorLaunch) -> Result<Command, Fault> {
    let EmulatorLaunch { program, variables, arguments, member } = launch;
    let erts = erts()?;
    let takes_calls = !matches!(program, NodeProgram::File(_));
    modules::lay_out()
        .and(EmulatorRole { member, takes_calls }.save())
        .map_err(workspace::fault)?;

    let plain = ["+Bd", "-boot", "no_dot_erlang"];
    let (mut command, words) = match &program {
        NodeProgram::Node => (erlexec(&erts, OTP), words(&[&plain, &["-noinput"]])),
        NodeProgram::File(file) if escript_header(file)?.is_some() => {
            let mut escript = program_of(&erts, "escript", OTP);
            escript.env("ESCRIPT_EMULATOR", erts.join("bin/erlexec"));
            (escript, words(&[&[file]]))
        }
        NodeProgram::File(file) => {
            let run = ["-noshell", "-s", "donjon_code", "run", "-extra", file];
            (erlexec(&erts, OTP), words(&[&plain, &run]))
        }
        NodeProgram::Release(root) => release(root, &erts, arguments.is_empty())?,
    };
    command.envs(variables);
    conceal(&mut command, words.iter().chain(&arguments));
    Ok(command)
}

fn words(groups: &[&[&str]]) -> Vec<String> {
    groups.concat().into_iter().map(Into::into).collect()
}

fn erlexec(erts: &Path, root: &str) -> Command {
    program_of(erts, "erlexec", root)
}

/// One of ERTS's programs, with the variables that the script `erl` would set.
fn program_of(erts: &Path, name: &str, root: &str) -> Command {
    let mut command = super::command(&erts.join("bin").join(name).to_string_lossy());
    command.envs([("ROOTDIR", root), ("EMU", "beam"), ("PROGNAME", "erl")]);
    command.env("BINDIR", erts.join("bin"));
    command
}

/// The command that starts a release. Unless the owner has given a command, the start script gets
/// the one that runs the release in the foreground.
fn release(root: &str, erts: &Path, needs_command: bool) -> Result<(Command, Vec<String>), Fault> {
    let versions = read_whole(format!("{root}/releases/start_erl.data")).unwrap_or_default();
    let versions = String::from_utf8_lossy(&versions);
    let version = versions.split_whitespace().nth(1).unwrap_or_default();
    let folder = PathBuf::from(format!("{root}/releases/{version}"));
    let description = entry_of(&folder, |name| name.ends_with(".rel"));
    let description = description.ok_or(Fault::failed("the release has no .rel file"))?;
    let name = description.file_stem().unwrap_or_default().to_string_lossy();

    let script = format!("{root}/bin/{name}");
    let (mut command, words) = match read_whole(&script) {
        Ok(text) => {
            let start = match String::from_utf8_lossy(&text) {
                _ if folder.join("elixir").exists() => "start",
                text if text.contains("foreground") => "foreground",
                // The simple script of relx passes its arguments on to `erl`.
                _ => "-noinput",
            };
            (super::command(&script), words(&[&[start][..usize::from(needs_command)]]))
        }
        Err(_) => {
            let otp = if has_otp(Path::new(root)) { root } else { OTP };
            (erlexec(erts, root), flags_without_script(&folder, &name, otp))
        }
    };
    command.env("RELEASE_ROOT", root);
    Ok((command, words))
}

/// For a release as `systools` makes it.
fn flags_without_script(folder: &Path, name: &str, otp: &str) -> Vec<String> {
    let path = |file: &str| folder.join(file).to_string_lossy().into_owned();
    let boot = path(if folder.join("start.boot").exists() { "start" } else { name });
    let mut flags = words(&[&["+Bd", "-noshell", "-boot", &boot]]);
    for variable in ["SYSTEM_LIB_DIR", "ERTS_LIB_DIR"] {
        flags.extend(["-boot_var".into(), variable.into(), format!("{otp}/lib")]);
    }
    for (flag, file) in [("-config", "sys.config"), ("-args_file", "vm.args")] {
        flags.extend(
            folder.join(file).exists().then(|| [flag.into(), path(file)]).into_iter().flatten(),
        );
    }
    flags.push("-extra".into());
    flags
}

/// A release's ERTS travels in the bundle, where it is measured. The release's script looks for it
/// in the release's own folder, so it is linked or copied there.
fn restore_erts(erts: &Path, root: &Path) -> io::Result<()> {
    let bin = root.join(erts.file_name().unwrap_or_default()).join("bin");
    fs::create_dir_all(&bin)?;
    for entry in fs::read_dir(erts.join("bin"))? {
        let (from, name) = entry.map(|it| (it.path(), it.file_name()))?;
        let (to, is_copied) = (bin.join(&name), SELF_LOCATING.iter().any(|it| name == *it));
        // Files that an earlier boot has put here are kept, since a boot must not need space on the
        // disk.
        let is_in_place = match is_copied {
            true => read_whole(&to).ok() == Some(fs::read(&from)?),
            false => to.read_link().is_ok_and(|target| target == from),
        };
        if !is_in_place {
            // If something is left in the way, the next step says so.
            let _ = fs::remove_file(&to);
            if is_copied {
                fs::copy(from, to).map(drop)
            } else {
                std::os::unix::fs::symlink(from, to)
            }?;
        }
    }
    Ok(())
}

fn entry_of(folder: &Path, is_wanted: impl Fn(&str) -> bool) -> Option<PathBuf> {
    let entries = fs::read_dir(folder).ok()?.flatten();
    entries.filter(|it| it.file_name().to_str().is_some_and(&is_wanted)).map(|it| it.path()).min()
}
