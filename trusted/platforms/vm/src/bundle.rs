//! Copies the bundle from the host's disk into memory, and holds it to the measured index.
//!
//! Only the index says what is read and where it goes. Init parses nothing on the disk.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use donjon_protocol::bundle_disk::{BundleIndex, INDEX_FILE};
use donjon_protocol::crypto::Hasher;
use donjon_protocol::encoding::decode;

use crate::disk::DISK_PATIENCE;
use crate::failure::{
    BAD_BUNDLE, BAD_IMAGE, Because, BootFailure, FAILED_BUNDLE, LARGE_BUNDLE, NO_BUNDLE,
};
use crate::{names_in, poll_for};

const FOLDER: &str = "/bundle";
const PIECE: usize = 1 << 20;

/// Only [`load`] makes one, so nothing can be launched before the check.
#[derive(Clone, Copy)]
pub(crate) struct VerifiedBundle(());

impl VerifiedBundle {
    pub fn folder(self) -> &'static Path {
        FOLDER.as_ref()
    }
}

pub(crate) fn load() -> Result<VerifiedBundle, BootFailure> {
    let index = fs::read(Path::new("/").join(INDEX_FILE)).because(BAD_IMAGE)?;
    let index: BundleIndex = decode(&index).map_err(|_| BAD_IMAGE)?;
    let open_if_marked = |name: &String| {
        let (mut disk, mut mark) = (File::open(format!("/dev/{name}")).ok()?, [0; 32]);
        (disk.read_exact(&mut mark).is_ok() && mark == index.digest.0).then_some(disk)
    };
    let find = || names_in("/sys/class/block").iter().find_map(open_if_marked);
    unpack(&index, poll_for(DISK_PATIENCE, find).ok_or(NO_BUNDLE)?, FOLDER.as_ref())?;
    Ok(VerifiedBundle(()))
}

/// Each byte is read once, so the host cannot show the hash one thing and the file another. After
/// a failure, nothing in `folder` may be used.
pub fn unpack(index: &BundleIndex, mut disk: impl Read, folder: &Path) -> Result<(), BootFailure> {
    let (mut hasher, mut buffer) = (Hasher::default(), vec![0; PIECE]);
    for (name, size) in &index.files {
        let path = folder.join(name);
        fs::create_dir_all(path.parent().unwrap_or(folder)).because(LARGE_BUNDLE)?;
        let created = File::options().write(true).create_new(true).mode(0o755).open(path);
        let (mut file, mut left) = (created.because(LARGE_BUNDLE)?, *size);
        while left > 0 {
            let piece = &mut buffer[..left.min(PIECE as u64) as usize];
            match disk.read_exact(piece) {
                Err(it) if it.kind() == ErrorKind::UnexpectedEof => return Err(BAD_BUNDLE.into()),
                read => read.because(FAILED_BUNDLE)?,
            }
            hasher.update(piece);
            file.write_all(piece).because(LARGE_BUNDLE)?;
            left -= piece.len() as u64;
        }
    }
    match hasher.finish() == index.digest {
        true => Ok(()),
        false => Err(BAD_BUNDLE.into()),
    }
}
