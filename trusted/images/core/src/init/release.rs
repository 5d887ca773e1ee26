//! Keeps the running release in the sealed folder, so that what the workload writes there lasts.
//!
//! ```text
//! /data/.donjon-release/current/      the release
//!                       shipped       the list of the files that it came with
//!                       changed/ID/   files of an earlier release that its workload had changed
//! ```
//!
//! Each step can be repeated, and a boot goes on where a crash has left off.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use donjon_core::folder;
use donjon_protocol::encoding::{decode, encode};
use donjon_protocol::workload::{RELEASE_FOLDER, SHIPPED_LIST};
use donjon_workload::workspace;
use minicbor::{Decode, Encode};

use super::files::read_whole;

/// The files that a release came with.
#[derive(Encode, Decode)]
struct ReleaseFileList {
    #[n(0)]
    deployment: u64,
    #[n(1)]
    files: Vec<PathBuf>,
    /// Whether all of them have been put into place.
    #[n(2)]
    is_whole: bool,
}

fn path_of(name: &str) -> PathBuf {
    Path::new(folder::PATH).join(RELEASE_FOLDER).join(name)
}

pub fn root() -> PathBuf {
    path_of("current")
}

fn changed(deployment: u64) -> PathBuf {
    path_of("changed").join(deployment.to_string())
}

fn unless_missing(result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error)
            if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) =>
        {
            Ok(())
        }
        other => other,
    }
}

fn at(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

/// Puts this deployment's release, whose files lie in `source`, into the folder, unless it is there
/// already.
///
/// The workload can write anywhere in the folder, so nothing found there is believed about a
/// deployment that `is_new`.
pub fn install(deployment: u64, source: &Path, is_new: bool) -> io::Result<()> {
    let list_path = path_of(SHIPPED_LIST);
    let earlier =
        read_whole(&list_path).ok().and_then(|bytes| decode::<ReleaseFileList>(&bytes).ok());
    if !is_new && earlier.as_ref().is_some_and(|it| it.is_whole && it.deployment == deployment) {
        return Ok(());
    }
    let files = workspace::tree(source, Path::new(""))?.into_iter().map(|(_, name)| name).collect();
    let (mut file_list, time) =
        (ReleaseFileList { deployment, files, is_whole: false }, SystemTime::now());
    if let Some(earlier) = &earlier {
        retire(earlier, list_path.metadata()?.modified()?, &file_list.files)?;
    }
    if is_new {
        unless_missing(fs::remove_dir_all(changed(deployment)))?;
    }
    file_list.save(time)?;
    for name in &file_list.files {
        install_file(&source.join(name), name, time).map_err(at(&root().join(name)))?;
    }
    let own_changes = changed(deployment);
    if own_changes.exists() {
        for (from, to) in workspace::tree(&own_changes, &root())? {
            to.parent().map_or(Ok(()), fs::create_dir_all)?;
            unless_missing(fs::remove_file(&to)).and_then(|()| fs::hard_link(from, to))?;
        }
    }
    file_list.is_whole = true;
    file_list.save(time)?;
    unless_missing(fs::remove_dir_all(own_changes))
}

/// Removes a release's files, and any files of its workload that are in the way of the `next`
/// release. What the workload has written is kept aside, since the release may come back.
fn retire(file_list: &ReleaseFileList, time: SystemTime, next: &[PathBuf]) -> io::Result<()> {
    // `RELEASES` goes too. If it stayed, a release that comes without one would pass for the
    // version that a hot upgrade has recorded there.
    let names = file_list
        .files
        .iter()
        .chain(next)
        .map(PathBuf::as_path)
        .chain([Path::new("releases/RELEASES")]);
    for name in names {
        let path = root().join(name);
        let Some(file) = path.symlink_metadata().ok().filter(|it| !it.is_dir()) else { continue };
        let removed = if file.is_file() && file_list.is_whole && file.modified()? != time {
            let kept = changed(file_list.deployment).join(name);
            kept.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::rename(&path, kept))
        } else {
            fs::remove_file(&path)
        };
        removed.map_err(at(&path))?;
    }
    let folders = file_list.files.iter().flat_map(|name| name.ancestors().skip(1));
    // Folders that hold something of the workload's stay.
    let folders = std::collections::BTreeSet::from_iter(folders);
    folders.into_iter().rev().for_each(|name| _ = fs::remove_dir(root().join(name)));
    Ok(())
}

fn install_file(source: &Path, name: &Path, time: SystemTime) -> io::Result<()> {
    let path = root().join(name);
    if name.starts_with("releases") {
        // relx's script would prefer the copy that it has made of the earlier release's file.
        unless_missing(fs::remove_file(
            path.with_file_name(format!("{}.orig", name.file_name().unwrap_or_default().display())),
        ))?;
    }
    // It may be a link to a file of the workload's.
    unless_missing(fs::remove_file(&path))?;
    let (mut file, mode) = (workspace::create(&path)?, source.metadata()?.permissions());
    file.write_all(&fs::read(source)?)?;
    if mode != file.metadata()?.permissions() {
        file.set_permissions(mode)?;
    }
    file.set_modified(time)
}

/// Drops the changes of releases that cannot come back.
pub fn forget_all_but(deployments: &[u64]) -> io::Result<()> {
    for entry in fs::read_dir(path_of("changed")).into_iter().flatten() {
        let path = entry?.path();
        if !deployments.iter().any(|it| changed(*it) == path) {
            fs::remove_dir_all(path)?;
        }
    }
    Ok(())
}

impl ReleaseFileList {
    fn save(&self, time: SystemTime) -> io::Result<()> {
        let draft = path_of("draft");
        unless_missing(fs::remove_file(&draft))?;
        let mut file = workspace::create(&draft)?;
        file.write_all(&encode(self))?;
        file.set_modified(time)?;
        fs::rename(draft, path_of(SHIPPED_LIST))
    }
}
