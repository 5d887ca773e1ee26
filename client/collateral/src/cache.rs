//! Keeps fetched collateral until it expires. An entry is verified like any other collateral, so
//! the cache is not trusted, and one that cannot be read or written is merely a miss.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use aws_lc_rs::digest::{SHA256, digest};
use donjon_verifier::Collateral;
use jiff::Timestamp;

use crate::files;

/// The first line of an entry. The collateral's JSON follows.
const HEADER: &[u8] = b"donjon collateral 1\n";
/// Less than a day, so that a daily job never finds it just too early.
const REFRESH_INTERVAL: Duration = Duration::from_secs(20 * 60 * 60);

pub(crate) struct CacheEntry<'a> {
    folder: &'a Path,
    path: PathBuf,
}

impl<'a> CacheEntry<'a> {
    pub fn new(folder: &'a Path, key: &[u8]) -> Self {
        Self { folder, path: folder.join(hex::encode(digest(&SHA256, key))) }
    }

    pub fn load(&self, at: Timestamp) -> Option<Collateral> {
        let bytes = files::contents(&self.path).ok()?;
        let collateral = Collateral::from_bytes(bytes.strip_prefix(HEADER)?).ok()?;
        let is_valid = at <= collateral.expires().ok()?;
        (is_valid && !collateral.lacks_revocation_list()).then_some(collateral)
    }

    /// Whether the service should be asked again by `at`.
    pub fn is_due(&self, at: Timestamp) -> bool {
        let asked = self.path.metadata().and_then(|it| it.modified());
        asked.is_ok_and(|asked| asked + REFRESH_INTERVAL < SystemTime::from(at))
    }

    /// Notes that the service is being asked, so that an outage delays one command and not all.
    pub fn postpone(&self) -> io::Result<()> {
        File::open(&self.path)?.set_modified(SystemTime::now())
    }

    /// Replaces the entry in one step, since several commands may share the cache.
    pub fn store(&self, collateral: &Collateral) -> io::Result<()> {
        std::fs::create_dir_all(self.folder)?;
        let mut file = tempfile::NamedTempFile::new_in(self.folder)?;
        file.write_all(&[HEADER, &collateral.to_bytes()].concat())?;
        file.persist(&self.path)?;
        Ok(())
    }
}
