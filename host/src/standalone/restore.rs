//! Puts a backup's files in the place of a sealed folder, all at once.
//!
//! They are gathered in a folder beside it, and the two change places. The files stay locked until
//! their owner opens them, so it does no harm if another bundle is started on them meanwhile.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use donjon_launcher::frontend::DeadlineStream;
use donjon_local_files::At;
use donjon_protocol::backup::{MAX_PIECE, Piece};
use donjon_protocol::crypto::Nonce;
use donjon_protocol::fault::Fault;
use donjon_protocol::hosting::Restore;
use donjon_protocol::identity::Identity;
use donjon_protocol::text::Size;
use rustix::fs::{CWD, RenameFlags};

use crate::Result;
use crate::launcher::{Quota, SealedFolder};
use crate::standalone::SEALED;

/// In an enclave's folder.
const INCOMING: &str = "incoming";

/// The name of a file that marks the folder as coming from this restore, and moves with the
/// restored files. An enclave cannot make or touch it, since its name has a dot.
fn marker(id: Nonce) -> String {
    format!("restored.{id}")
}

/// Fails unless the state in an enclave's folder comes from the restore with this id.
pub fn confirm(folder: &Path, id: Nonce) -> std::result::Result<(), Fault> {
    match fs::exists(folder.join(SEALED).join(marker(id))).map_err(Fault::host)? {
        true => Ok(()),
        false => Err(Fault::missing("that restore has not taken place")),
    }
}

pub fn has_state(folder: &Path) -> bool {
    let names = donjon_local_files::names_in(&folder.join(SEALED));
    !names.is_ok_and(|names| !names.iter().any(|name| SealedFolder::may_hold(name, 0)))
}

/// Removes what a restore has left beside the sealed folder: its own files, or the old ones.
pub fn tidy(folder: &Path, quota: &Quota) -> Result<()> {
    let path = folder.join(INCOMING);
    let size = || -> u64 {
        let files = fs::read_dir(&path).into_iter().flatten().flatten();
        files.flat_map(|file| file.metadata()).map(|file| file.len()).sum()
    };
    let (before, removed) = (size(), donjon_local_files::remove_folder(&path));
    quota.give_back(before.saturating_sub(size()));
    Ok(removed?)
}

/// The files of a backup that are not in place yet. An enclave has one of these at a time.
pub struct StagedRestore {
    folder: PathBuf,
    quota: Arc<Quota>,
    /// What has been taken from the quota for the bytes to come.
    awaited: u64,
    files: usize,
    last: Option<(String, File)>,
}

impl StagedRestore {
    /// `identity` is that of the bundle that is to run on the files.
    pub fn begin(
        folder: &Path,
        identity: &Identity,
        order: &Restore,
        quota: Arc<Quota>,
    ) -> Result<Self> {
        if identity.pin.is_some() {
            return Err(Fault::refused("a pinned enclave takes no state from its owner").into());
        }
        if has_state(folder) && !order.may_replace {
            return Err(Fault::taken("it has state already").into());
        }
        tidy(folder, &quota)?;
        quota.take(order.size).map_err(|_| {
            Fault::limit(format!(
                "a backup of {} does not fit the disk quota beside the {} that are in use; remove \
                 an enclave, or ask the operator for more",
                Size(order.size),
                Size(quota.used())
            ))
        })?;
        let incoming =
            Self { folder: folder.into(), quota, awaited: order.size, files: 0, last: None };
        donjon_local_files::replace(&incoming.path().join(marker(order.id)), &[])?;
        Ok(incoming)
    }

    fn path(&self) -> PathBuf {
        self.folder.join(INCOMING)
    }

    pub fn add(&mut self, Piece { file: name, bytes }: Piece) -> Result<()> {
        if !SealedFolder::may_hold(&name, self.files) || bytes.len() as u64 > self.awaited {
            return Err(Fault::failed("these are not the files of a backup").into());
        }
        let path = self.path().join(&name);
        let mut file = match self.last.take() {
            Some((last, file)) if last == name => file,
            other => {
                other.map_or(Ok(()), |(_, file)| file.sync_data()).at("write in", self.path())?;
                self.files += 1;
                let file = File::options().write(true).create_new(true).mode(0o600).open(&path);
                file.at("write", &path)?
            }
        };
        let length = |file: &File| file.metadata().map_or(0, |it| it.len());
        let (before, written) = (length(&file), file.write_all(&bytes));
        self.awaited = self.awaited.saturating_sub(length(&file).saturating_sub(before));
        self.last = Some((name, file));
        Ok(written.at("write", path)?)
    }

    /// Takes the pieces from the client that has given the order.
    pub(crate) fn receive(&mut self, source: &mut DeadlineStream) -> Result<()> {
        source.ask_for_backup(self.awaited)?;
        while let Some(piece) = source.receive(MAX_PIECE)? {
            self.add(piece)?;
        }
        self.finish()
    }

    /// Returns once all the files are on the disk.
    pub fn finish(&mut self) -> Result<()> {
        if self.awaited > 0 || !self.path().join("root").exists() {
            return Err(Fault::failed("the backup is incomplete").into());
        }
        let synced = self.last.take().map_or(Ok(()), |(_, file)| file.sync_data());
        Ok(synced.and_then(|()| File::open(self.path())?.sync_all()).at("write", self.path())?)
    }

    /// After [`StagedRestore::finish`], and with the enclave stopped. The old state is deleted.
    pub fn put_in_place(self) -> Result<()> {
        let sealed = self.folder.join(SEALED);
        let _no_launcher = SealedFolder::open(&sealed, Quota::unlimited())?;
        // A plain rename is tried first. It works if the sealed folder is empty, and not every file
        // system can exchange.
        let moved = fs::rename(self.path(), &sealed).or_else(|_| {
            rustix::fs::renameat_with(CWD, self.path(), CWD, &sealed, RenameFlags::EXCHANGE)
                .map_err(io::Error::from)
        });
        Ok(moved.and_then(|()| File::open(&self.folder)?.sync_all()).at("replace", sealed)?)
    }
}

impl Drop for StagedRestore {
    fn drop(&mut self) {
        self.quota.give_back(self.awaited);
        // The next start or restore tries again.
        let _ = tidy(&self.folder, &self.quota);
    }
}
