//! Where a deployment lies in the enclave's memory.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use donjon_core::{PartBatches, folder, is_program};
use donjon_protocol::fault::Fault;
use donjon_protocol::workload::{Area, Part, is_overlay};
use parking_lot::Mutex;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// The environment variables of each deployment that is laid out.
static VARIABLES: Mutex<BTreeMap<u64, Vec<(String, String)>>> = Mutex::new(BTreeMap::new());

pub fn root(id: u64) -> String {
    format!("/work/{id}")
}

pub fn area(id: u64, area: Area) -> String {
    let name = match area {
        Area::Release => "release",
        Area::Code => "code",
        Area::Given => "given",
    };
    format!("{}/{name}", root(id))
}

pub fn fault(error: io::Error) -> Fault {
    match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::OutOfMemory => {
            crate::identity().limits.memory_fault()
        }
        _ => Fault::failed(format!("the workload cannot be laid out: {error}")),
    }
}

pub fn variables(id: u64) -> Vec<(String, String)> {
    VARIABLES.lock().get(&id).cloned().unwrap_or_default()
}

/// Frees what [`unpack`] laid out.
pub fn discard(id: u64) {
    VARIABLES.lock().remove(&id);
    // A deployment of variables alone has no folder.
    let _ = fs::remove_dir_all(root(id));
}

/// Writes the files, and keeps the environment variables.
pub fn unpack(id: u64, parts: PartBatches) -> Result<(), Fault> {
    let (mut variables, mut aliases) = (Vec::new(), Vec::new());
    let mut file = None;
    // The area of a file whose first bytes are still to come.
    let mut starting = None;
    for batch in parts {
        for part in batch? {
            match part {
                Part::File(kind, path) => {
                    file = Some(create(&Path::new(&area(id, kind)).join(path)).map_err(fault)?);
                    starting = Some(kind);
                }
                Part::Data(bytes) => {
                    let written = file.iter_mut().try_for_each(|file| match starting.take() {
                        Some(area) => write_start(file, area, &bytes),
                        None => file.write_all(&bytes),
                    });
                    written.map_err(fault)?;
                }
                Part::Alias(path, target) => aliases.push((path, target)),
                Part::Variable(name, value) => variables.push((name, value)),
            }
        }
    }
    // Not every platform has links, so an alias is a copy.
    let release = PathBuf::from(area(id, Area::Release));
    // Aliases are copied in the order in which they were hashed, since one may lie within another.
    aliases.sort();
    for (path, target) in aliases {
        let copies = tree(&release.join(&target), &release.join(path));
        let copies = copies.map_err(|_| Fault::failed("a link in the release leads nowhere"))?;
        copies.iter().try_for_each(|(from, to)| copy(from, to)).map_err(fault)?;
    }
    VARIABLES.lock().insert(id, variables);
    Ok(())
}

fn write_start(file: &mut File, area: Area, bytes: &[u8]) -> io::Result<()> {
    if is_program(bytes) {
        file.set_permissions(fs::Permissions::from_mode(0o755))?;
    }
    // Editors write this mark, and Erlang's scanner rejects it.
    file.write_all(
        bytes.strip_prefix(BYTE_ORDER_MARK).filter(|_| area == Area::Code).unwrap_or(bytes),
    )
}

/// The files of a deployment that belong in the working directory, each with its path there.
/// A rebar3 release expects its overlays there too.
pub fn published(id: u64) -> io::Result<Vec<(PathBuf, PathBuf)>> {
    let (given, release) = (area(id, Area::Given), area(id, Area::Release));
    let entries = [release.as_str(), &given].into_iter().flat_map(fs::read_dir).flatten().flatten();
    let mut files = Vec::new();
    for entry in entries {
        let (path, name) = (entry.path(), entry.file_name());
        if !path.starts_with(&release) || is_overlay(&name.to_string_lossy()) {
            files.extend(tree(&path, Path::new(&name))?);
        }
    }
    Ok(files)
}

/// Puts a deployment's files into the working directory, where the workload cannot change them.
pub fn publish(id: u64) -> Result<(), Fault> {
    let Some(core) = donjon_core::started() else { return crate::remote::publish(id) };
    published(id).map_err(fault)?.into_iter().try_for_each(|(from, to)| {
        core.data.provide(&to.to_string_lossy(), fs::read(from).map_err(fault)?)
    })
}

/// For a run, whose working directory is plain memory.
pub fn copy_published(id: u64) -> Result<(), Fault> {
    let mut files = published(id).map_err(fault)?.into_iter();
    files.try_for_each(|(from, to)| copy(&from, &Path::new(folder::PATH).join(to))).map_err(fault)
}

/// Pairs each file under `from` with its place under `to`.
pub fn tree(from: &Path, to: &Path) -> io::Result<Vec<(PathBuf, PathBuf)>> {
    if !fs::metadata(from)?.is_dir() {
        return Ok(vec![(from.into(), to.into())]);
    }
    let mut files = Vec::new();
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        files.extend(tree(&entry.path(), &to.join(entry.file_name()))?);
    }
    Ok(files)
}

fn copy(from: &Path, to: &Path) -> io::Result<()> {
    write_start(&mut create(to)?, Area::Release, &fs::read(from)?)
}

pub fn create(path: &Path) -> io::Result<File> {
    let file = File::create(path).or_else(|_| {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        File::create(path)
    })?;
    if path.extension().is_some_and(|extension| extension == "so") {
        file.set_permissions(fs::Permissions::from_mode(0o700))?;
    }
    Ok(file)
}
