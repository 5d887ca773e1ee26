//! Finds the shared libraries that a program needs, without running any of it.

#![forbid(unsafe_code)]

mod dynamic;
mod positioned;
mod script;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use donjon_local_files::At;
use donjon_protocol::text::Escaped;

pub use dynamic::{Dynamic, ELF_MAGIC};
pub use script::{Interpreter, MAX_FIRST_LINE};

use positioned::PositionedFile;

pub const LOADER: &str = "ld-linux-x86-64.so.2";
/// The libraries that the bundle of a native or lua enclave has. Any other library is sent along
/// with the code.
pub const USUAL: [&str; 9] = [
    LOADER,
    "libc.so.6",
    "libdl.so.2",
    "libgcc_s.so.1",
    "libm.so.6",
    "libpthread.so.0",
    "libresolv.so.2",
    "librt.so.1",
    "libutil.so.1",
];
const SYSTEM_FOLDERS: [&str; 5] = [
    "/usr/local/lib",
    "/usr/lib/x86_64-linux-gnu",
    "/lib/x86_64-linux-gnu",
    "/usr/lib64",
    "/usr/lib",
];

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    File(#[from] donjon_local_files::FileError),
    /// The text says why, and what to do.
    #[error("{0}")]
    Unusable(String),
}

pub type Result<T> = std::result::Result<T, Error>;

/// One library of each name, for the whole enclave.
#[derive(Clone, Default)]
pub struct Libraries {
    /// Searched before all others.
    pub preferred: Vec<PathBuf>,
    /// Searched after all others.
    last_resort: Vec<PathBuf>,
    /// The libraries that the enclave has already.
    present: &'static [&'static str],
    /// In the order in which they were added.
    found: Vec<(String, PathBuf)>,
}

impl Libraries {
    /// The libraries that must be sent along with the library at `path`. Its own folder is searched
    /// too.
    pub fn travelling_with(path: &Path) -> Result<Self> {
        let (_, mut last_resort) = inspect(path)?;
        last_resort.extend(path.parent().map(Into::into));
        let mut libraries = Self { last_resort, present: &USUAL, ..Self::default() };
        libraries.add_needs_of(path)?;
        Ok(libraries)
    }

    pub fn add_needs_of(&mut self, path: &Path) -> Result<()> {
        let (dynamic, own) = inspect(path)?;
        dynamic.needed.iter().try_for_each(|name| self.add(name, &own, &path.to_string_lossy()))
    }

    pub fn add(&mut self, name: &str, own_folders: &[PathBuf], needed_by: &str) -> Result<()> {
        if self.found.iter().any(|(it, _)| it == name) || self.present.contains(&name) {
            return Ok(());
        }
        let unusable =
            |why| Error::Unusable(format!("{} needs {}{why}", Escaped(needed_by), Escaped(name)));
        if name.contains('/') {
            return Err(unusable(" by its path, which no enclave has; link it with -L and -l"));
        }
        let path = self.search(name, own_folders).ok_or_else(|| {
            unusable(
                ", which is not on this machine; install it, or add its folder to LD_LIBRARY_PATH",
            )
        })?;
        self.found.push((name.into(), path.clone()));
        self.add_needs_of(&path)
    }

    /// Where this machine has the library of this name.
    pub fn search(&self, name: &str, own_folders: &[PathBuf]) -> Option<PathBuf> {
        let variable = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let folders = (self.preferred.iter().chain(own_folders).cloned())
            .chain(std::env::split_paths(&variable).filter(|folder| folder.is_absolute()))
            .chain(SYSTEM_FOLDERS.map(PathBuf::from))
            .chain(self.last_resort.iter().cloned());
        let mut paths = folders.map(|folder| folder.join(name));
        paths.find(|path| !name.contains('/') && path.is_file())
    }

    /// Keeps the libraries that the closure `add` adds if it succeeds, and none of them if it
    /// fails.
    pub fn all_or_none(&mut self, add: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let count = self.found.len();
        add(self).inspect_err(|_| self.found.truncate(count))
    }

    /// Fails if a library that was found is older than the one that `object` was built with.
    pub fn check_versions(&self, object: &Dynamic, name: &str) -> Result<()> {
        for (library, path) in self.found.iter().filter(|(it, _)| object.needed.contains(it)) {
            let dynamic = Dynamic::read(PositionedFile::open(path).at("read", path)?, library)?;
            let defined: BTreeSet<_> = dynamic.strings().collect();
            let mut wanted = object.versions.iter().filter(|(of, _)| of == library);
            if let Some((_, version)) = wanted.find(|(_, it)| !defined.contains(it.as_bytes())) {
                return Err(Error::Unusable(format!(
                    "{} needs {}, which {} lacks; put the `erl` that built it on PATH, or the \
                     folder of a newer library in LD_LIBRARY_PATH",
                    Escaped(name),
                    Escaped(version),
                    path.display()
                )));
            }
        }
        Ok(())
    }

    pub fn paths(&self) -> impl Iterator<Item = (&String, &PathBuf)> {
        self.found.iter().map(|(name, path)| (name, path))
    }
}

/// Also gives the folders in which the file looks for its libraries.
fn inspect(path: &Path) -> Result<(Dynamic, Vec<PathBuf>)> {
    let dynamic =
        Dynamic::read(PositionedFile::open(path).at("read", path)?, &path.to_string_lossy())?;
    if !dynamic.search.iter().any(|folder| folder.contains("ORIGIN")) {
        let own = dynamic.search.iter().map(PathBuf::from).collect();
        return Ok((dynamic, own));
    }
    let real = path.canonicalize().at("read", path)?;
    let origin = real.parent().unwrap_or(&real).to_string_lossy().into_owned();
    let expand = |folder: &String| folder.replace("${ORIGIN}", &origin).replace("$ORIGIN", &origin);
    let own = dynamic.search.iter().map(expand).map(PathBuf::from).collect();
    Ok((dynamic, own))
}
