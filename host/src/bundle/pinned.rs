//! A pinned enclave's state opens under one bundle only, which a later Donjon or a later system
//! library cannot make again. So that bundle is kept in the enclave's folder, beside its state.

use std::fs::File;
use std::path::{Path, PathBuf};

use donjon_local_files::At;
use donjon_protocol::fault::Fault;
use donjon_protocol::identity::Identity;

use super::{Label, Tree, Trees};
use crate::Result;
use crate::launcher::Quota;
use crate::standalone::SEALED;

/// The folder, inside an enclave's own, that holds its pinned bundles.
pub const FOLDER: &str = "pinned";

/// Named by its identity, so that launching another bundle by mistake does not replace it.
pub fn path(folder: &Path, identity: &Identity) -> PathBuf {
    folder.join(FOLDER).join(format!("{}.bundle", identity.digest()))
}

/// Does nothing for a bundle that is not pinned, is kept already, or has had its files changed.
pub fn keep(folder: &Path, label: &Label, tree: &Tree, quota: &Quota) -> Result<()> {
    let (identity, path) = (&label.identity, path(folder, &label.identity));
    if identity.pin.is_none() || path.exists() || Tree::digest_of(&tree.files()?) != identity.tree {
        return Ok(());
    }
    let kept = folder.join(FOLDER);
    donjon_local_files::make_folder(&kept)?;
    let draft = tempfile::NamedTempFile::new_in(&kept).at("write in", &kept)?;
    super::write(label, tree, draft.as_file())?;
    let size = draft.as_file().metadata().at("write", &path)?.len();
    quota.take(size).map_err(|_| {
        Fault::limit("a pinned bundle is kept with its state, and this one is over the disk quota")
    })?;
    let saved = draft.as_file().sync_data().and_then(|()| {
        draft.persist(&path)?;
        [kept.as_path(), folder].into_iter().try_for_each(|it| File::open(it)?.sync_all())
    });
    Ok(saved.inspect_err(|_| quota.give_back(size)).at("write", &path)?)
}

/// As [`keep`], for a host. If the enclave already has state, a failure is only logged: refusing to
/// launch would not make that state any safer.
pub fn keep_for_launch(folder: &Path, label: &Label, tree: &Tree, quota: &Quota) -> Result<()> {
    match keep(folder, label, tree, quota) {
        Err(error)
            if donjon_local_files::names_in(&folder.join(SEALED))
                .is_ok_and(|it| !it.is_empty()) =>
        {
            let folder = folder.display();
            crate::log(format_args!("donjon: cannot keep the pinned bundle in {folder}: {error}"));
            Ok(())
        }
        kept => kept,
    }
}

/// The files of `identity`: from the cache, or else from the bundle that is kept in `folder`.
pub fn tree(trees: &Trees, folder: &Path, identity: &Identity) -> Result<Option<Tree>> {
    let (cached, path) = (trees.get(identity.tree), path(folder, identity));
    if !path.exists() || cached.as_ref().is_some_and(Tree::is_whole) {
        return Ok(cached);
    }
    let (_, tree) = super::read(trees, File::open(&path).at("read", &path)?)?;
    Ok(Some(tree).filter(|tree| tree.digest == identity.tree))
}
