//! A workload on its way into an enclave, and the hashes that name it.

use std::collections::BTreeMap;

use minicbor::{Decode, Encode};

use crate::crypto::{Digest, Hasher};
use crate::encoding::Bytes;
use crate::fault::Fault;
use crate::text::Escaped;

/// The folder in `/data` that holds the running release. No listing shows it.
pub const RELEASE_FOLDER: &str = ".donjon-release";
/// A file in [`RELEASE_FOLDER`] that lists the files that the release came with. Those that are
/// unchanged have the same modification time as the list.
pub const SHIPPED_LIST: &str = "shipped";
/// The folder in `/data` that holds the data as a failed deploy left it. No listing shows it.
pub const SET_ASIDE: &str = ".donjon-set-aside";
/// How many files and variables one workload may have.
pub const MAX_ENTRIES: usize = 100_000;
/// The prefix that marks a file in [`Area::Code`] as a library that the code needs.
pub const NEEDED: &str = "needs:";
const MAX_PATH: usize = 1024;
const MAX_VARIABLE: usize = 128 << 10;
/// The key of a release in [`Contents::code`]. No file name has a slash.
const RELEASE: &str = "release/";

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub enum Part {
    /// Starts a file, whose bytes follow as `Data`.
    #[n(0)]
    File(#[n(0)] Area, #[n(1)] String),
    #[n(1)]
    Data(#[n(0)] Bytes),
    /// A path in the release that stands for another path in it: a link in the tarball.
    #[n(2)]
    Alias(#[n(0)] String, #[n(1)] String),
    #[n(3)]
    Variable(#[n(0)] String, #[n(1)] String),
}

impl Part {
    /// If this part starts a file that belongs in the working directory, gives the file's path
    /// there.
    pub fn name_in_data(&self) -> Option<&str> {
        match self {
            Self::File(Area::Given, path) => Some(path),
            Self::File(Area::Release, path) if is_overlay(path) => Some(path),
            _ => None,
        }
    }
}

/// Whether this path in a release lies outside OTP's own folders. A rebar3 release expects such
/// files in its working directory.
pub fn is_overlay(path: &str) -> bool {
    let top = path.split('/').next().unwrap_or(path);
    !(["bin", "lib", "releases"].contains(&top) || top.starts_with("erts-"))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(index_only)]
pub enum Area {
    /// The tree of a release, which replaces all earlier code.
    #[n(0)]
    Release,
    /// Single files of code, which join what is there.
    #[n(1)]
    Code,
    /// Files for the workload to read.
    #[n(2)]
    Given,
}

/// The hashes of what a workload consists of.
#[derive(Clone, Debug, Default, PartialEq, Encode, Decode)]
pub struct Contents {
    #[n(0)]
    pub code: BTreeMap<String, Digest>,
    #[n(1)]
    pub files: BTreeMap<String, Digest>,
    #[n(2)]
    pub variables: BTreeMap<String, Digest>,
}

impl Contents {
    pub fn has_release(&self) -> bool {
        self.code.contains_key(RELEASE)
    }

    pub fn code_digest(&self) -> Digest {
        Digest::labelled("donjon code 1", &self.code)
    }

    pub fn given_digest(&self) -> Digest {
        Digest::labelled("donjon given 1", &(&self.files, &self.variables))
    }

    /// Adds the entries of `newer`, which replace those of the same name.
    pub fn merge(&mut self, newer: &Self) {
        self.code.extend(newer.code.clone());
        self.files.extend(newer.files.clone());
        self.variables.extend(newer.variables.clone());
    }

    /// Whether merging these contents into `older` would leave nothing of `older`.
    pub fn replaces(&self, older: &Self) -> bool {
        let covers = |new: &BTreeMap<_, _>, old: &BTreeMap<String, Digest>| {
            old.keys().all(|name| new.contains_key(name))
        };
        self.has_release()
            || covers(&self.code, &older.code)
                && covers(&self.files, &older.files)
                && covers(&self.variables, &older.variables)
    }
}

/// Checks and hashes the parts of a workload as they go by.
#[derive(Default)]
pub struct ContentsHasher {
    contents: Contents,
    release: BTreeMap<String, Digest>,
    aliases: BTreeMap<String, String>,
    open: Option<(Area, String, Hasher)>,
    entries: usize,
}

impl ContentsHasher {
    pub fn add(&mut self, part: &Part) -> Result<(), Fault> {
        if let Part::Data(bytes) = part {
            let (_, _, hasher) = self.open.as_mut().ok_or(Fault::failed("data without a file"))?;
            hasher.update(bytes);
            return Ok(());
        }
        self.close_file()?;
        self.entries += 1;
        if self.entries > MAX_ENTRIES {
            return Err(Fault::limit(format!("a workload may have {MAX_ENTRIES} files at most")));
        }
        match part {
            Part::Data(_) => Ok(()),
            Part::File(area, path) => {
                check_path(path)?;
                if *area == Area::Code && path.contains('/') {
                    return Err(Fault::failed(format!("`{}` is not a file name", Escaped(path))));
                }
                self.open = Some((*area, path.clone(), Hasher::default()));
                Ok(())
            }
            Part::Alias(path, target) => {
                check_path(path).and(check_path(target))?;
                insert_once(&mut self.aliases, path, target.clone())
            }
            Part::Variable(name, value) => {
                check_variable(name, value)?;
                insert_once(&mut self.contents.variables, name, Digest::of(value.as_bytes()))
            }
        }
    }

    pub fn finish(mut self) -> Result<Contents, Fault> {
        self.close_file()?;
        if !self.release.is_empty() || !self.aliases.is_empty() {
            let digest = Digest::labelled("donjon release 1", &(&self.release, &self.aliases));
            self.contents.code.insert(RELEASE.into(), digest);
        }
        Ok(self.contents)
    }

    fn close_file(&mut self) -> Result<(), Fault> {
        let Some((area, path, hasher)) = self.open.take() else { return Ok(()) };
        let files = match area {
            Area::Release => &mut self.release,
            Area::Code => &mut self.contents.code,
            Area::Given => &mut self.contents.files,
        };
        insert_once(files, &path, hasher.finish())
    }
}

fn insert_once<T>(map: &mut BTreeMap<String, T>, name: &str, value: T) -> Result<(), Fault> {
    match map.insert(name.into(), value) {
        None => Ok(()),
        Some(_) => Err(Fault::failed(format!("`{}` is given twice", Escaped(name)))),
    }
}

/// Accepts only a plain relative path, which cannot lead out of the folder it is joined to.
pub fn check_path(path: &str) -> Result<(), Fault> {
    if path.len() > MAX_PATH {
        return Err(Fault::limit(format!("a path is longer than {MAX_PATH} bytes")));
    }
    if path.contains('\0') || path.split('/').any(|step| matches!(step, "" | "." | "..")) {
        return Err(Fault::failed(format!("the path `{}` leads out of its folder", Escaped(path))));
    }
    Ok(())
}

fn check_variable(name: &str, value: &str) -> Result<(), Fault> {
    if name.len() + value.len() > MAX_VARIABLE {
        return Err(Fault::limit("an environment variable is larger than 128K; send it as --file"));
    }
    if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') {
        let name = Escaped(name);
        return Err(Fault::failed(format!("`{name}` cannot be an environment variable")));
    }
    Ok(())
}
