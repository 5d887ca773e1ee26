//! A folder that is given with `--file`.

use std::fs;
use std::path::{Path, PathBuf};

use donjon_local_files::At;
use donjon_protocol::workload::{MAX_ENTRIES, check_path};
use donjon_session::Result;

use super::unusable;

/// Each file under `top`, with the name that it has inside. That starts with the folder's own.
///
/// A link is followed only within the folder, so that nothing is sent that was not meant to be.
pub fn files_in(top: &Path) -> Result<Vec<(String, PathBuf)>> {
    let real_top = top.canonicalize().at("read", top)?;
    let own_name = top.file_name().or(real_top.file_name()).unwrap_or_default();
    let (mut files, mut seen) = (Vec::new(), 0);
    // Each comes with the folders that it was reached through.
    let mut waiting = vec![(PathBuf::from(own_name), top.to_owned(), Vec::new())];
    while let Some((name, path, mut above)) = waiting.pop() {
        let text = name.to_str().ok_or_else(|| unusable(&path, "has a name that is not UTF-8"))?;
        check_path(text).map_err(|fault| unusable(&path, &format!("cannot be given: {fault}")))?;
        let real = path.canonicalize().at("read", &path)?;
        seen += 1;
        if seen > MAX_ENTRIES {
            return Err(unusable(top, &format!("holds more than {MAX_ENTRIES} files")));
        } else if !real.starts_with(&real_top) {
            return Err(unusable(&path, "is a link that leads out of the folder; copy it there"));
        } else if above.contains(&real) {
            return Err(unusable(&path, "is a link to a folder that holds it; remove it"));
        } else if real.is_file() {
            files.push((text.into(), path));
        } else if real.is_dir() {
            above.push(real);
            for entry in fs::read_dir(&path).at("read", &path)? {
                let entry = entry.at("read", &path)?;
                waiting.push((name.join(entry.file_name()), entry.path(), above.clone()));
            }
        } else {
            return Err(unusable(&path, "is neither a file nor a folder; move it away"));
        }
    }
    if files.is_empty() {
        return Err(unusable(top, "is a folder without files"));
    }
    Ok(files)
}
