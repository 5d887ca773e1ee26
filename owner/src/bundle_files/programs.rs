//! The programs in a workload's `/bin`, which are copies of the owner's.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Error, Result};
use donjon_elf_deps::{ELF_MAGIC, Interpreter, MAX_FIRST_LINE};
use donjon_host::bundle::FileSource;
use donjon_local_files::At;
use donjon_protocol::text::Escaped;

use super::BundleFiles;

/// Inside, all of these are `/bin`.
pub(super) const FOLDERS: [&str; 4] = ["/usr/bin", "/bin", "/usr/sbin", "/sbin"];

/// What start scripts, their hooks and os_mon use. Not `logger`: relx's script would call it, and
/// there is no syslog to hear it.
const UTILITIES: &str = "[ awk basename cat chmod cp cut date dd df dirname du echo env expr \
    false find getconf grep head hostname id kill ln ls mkdir mkfifo mktemp mv nproc od printf ps \
    pwd readlink realpath rm rmdir sed seq sleep sort stat tail tee test touch tr true uname uniq \
    wc which whoami xargs";

/// The absolute path of what `--with` names. Links are not resolved, since a program may behave
/// according to the name that it is started by.
pub fn find_program(program: &Path) -> Result<PathBuf> {
    let shown = program.to_string_lossy();
    let unusable = |why: &str| Error::msg(format!("--with {}: {why}", Escaped(&shown)));
    let path = match shown.contains('/') {
        true => program.to_owned(),
        false => find_in(search_path(), &shown).ok_or_else(|| {
            unusable("there is no such program on PATH; install it, or give its path")
        })?,
    };
    if !path.is_file() {
        return Err(unusable("there is no such file; name the programs anew, or `--with none`"));
    }
    Ok(std::path::absolute(&path).at("find", &path)?)
}

fn search_path() -> Vec<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect()
}

fn find_in(folders: impl IntoIterator<Item: AsRef<Path>>, name: &str) -> Option<PathBuf> {
    let is_executable = |path: &PathBuf| {
        path.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0)
    };
    folders.into_iter().map(|folder| folder.as_ref().join(name)).find(is_executable)
}

/// The system's folders are searched before `PATH`, which often has a version manager's shim.
fn find_interpreter(name: &str) -> Option<PathBuf> {
    find_in(FOLDERS, name).or_else(|| find_in(search_path(), name)).filter(|path| is_elf(path))
}

fn start_of(path: &Path) -> std::io::Result<Vec<u8>> {
    let mut start = Vec::with_capacity(MAX_FIRST_LINE);
    File::open(path)?.take(MAX_FIRST_LINE as u64).read_to_end(&mut start)?;
    Ok(start)
}

pub(super) fn is_elf(path: &Path) -> bool {
    start_of(path).is_ok_and(|start| start.starts_with(ELF_MAGIC))
}

/// Whether the program that Linux starts for such a script has the same path inside.
pub(super) fn is_in_bin(interpreter: &Interpreter) -> bool {
    let folder = Path::new(&interpreter.path).parent();
    FOLDERS.iter().any(|it| folder == Some(Path::new(it)))
}

impl BundleFiles {
    /// Adds what `--with` names, in place of any utility of the same name, and a shell.
    pub fn add_programs(&mut self, paths: &[PathBuf]) -> Result<()> {
        for (index, path) in paths.iter().enumerate() {
            if let Some(other) = paths[..index].iter().find(|it| it.file_name() == path.file_name())
            {
                return Err(Error::msg(format!(
                    "--with names two programs that would have one name: {} and {}",
                    Escaped(&other.to_string_lossy()),
                    Escaped(&path.to_string_lossy())
                )));
            }
            self.sources.insert(place_of(path), FileSource::File(path.clone()));
        }
        // Only now, since one of them may be the interpreter of another.
        paths.iter().try_for_each(|path| self.add_program(path))?;
        if paths.is_empty() { Ok(()) } else { self.add_shell() }
    }

    /// A shell, and those of the usual utilities that this machine has.
    pub(super) fn add_utilities(&mut self) -> Result<()> {
        self.add_shell()?;
        for path in UTILITIES.split(' ').filter_map(|name| find_in(FOLDERS, name)) {
            // A utility that cannot be packed is left out. Naming it with `--with` shows the
            // reason.
            let _ = self.add_program(&path);
        }
        Ok(())
    }

    /// If the program had replaced one of the usual utilities, that utility is added again.
    pub(super) fn remove_program(&mut self, path: &Path) -> Result<()> {
        self.sources.remove(&place_of(path));
        let is_it = |name: &&str| path.file_name().is_some_and(|it| it == *name);
        let utility = UTILITIES.split(' ').chain(["sh"]).find(is_it);
        utility.map_or(Ok(()), |name| self.add_named(name).map(drop))
    }

    fn add_shell(&mut self) -> Result<()> {
        match self.add_named("sh")? {
            true => Ok(()),
            false => Err(Error::msg("this machine has no /bin/sh; install one")),
        }
    }

    /// Gives whether such a script can run now.
    pub(super) fn add_interpreter(&mut self, interpreter: &Interpreter) -> Result<bool> {
        let first = interpreter.path.rsplit('/').next().unwrap_or_default();
        Ok(is_in_bin(interpreter) && self.add_named(first)? && self.add_named(&interpreter.name)?)
    }

    /// Gives whether the program is there now.
    fn add_named(&mut self, name: &str) -> Result<bool> {
        if self.sources.contains_key(&format!("bin/{name}")) {
            return Ok(true);
        }
        Ok(find_interpreter(name).map(|path| self.add_program(&path)).transpose()?.is_some())
    }

    fn add_program(&mut self, path: &Path) -> Result<()> {
        // Nearly all are ELF files, and those are opened only once.
        if let Err(error) = self.libraries.all_or_none(|libraries| libraries.add_needs_of(path)) {
            let interpreter = Interpreter::of(&start_of(path).at("read", path)?).ok_or(error)?;
            if !self.add_interpreter(&interpreter)? {
                return Err(Error::msg(without_interpreter(&path.to_string_lossy(), &interpreter)));
            }
        }
        self.sources.insert(place_of(path), FileSource::File(path.into()));
        Ok(())
    }
}

pub(super) fn place_of(program: &Path) -> String {
    format!("bin/{}", program.file_name().unwrap_or_default().to_string_lossy())
}

/// Why `script` cannot run, and what to do about it.
pub(super) fn without_interpreter(script: &str, interpreter: &Interpreter) -> String {
    let (script, name) = (Escaped(script), Escaped(&interpreter.name));
    match is_in_bin(interpreter) {
        true => format!("{script} is a script for {name}, which is missing; add it with --with"),
        false => format!(
            "{script} is a script for {}, and an enclave has its programs in /bin; begin it with \
             `#!/usr/bin/env {name}`, and add that with --with",
            Escaped(&interpreter.path)
        ),
    }
}
