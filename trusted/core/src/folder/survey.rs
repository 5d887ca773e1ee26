//! Finds the changes that nobody has reported, by the files' times, lengths and modes.
//!
//! Gramine gives a file's time in seconds. So a file that has just changed may change again and
//! look the same. Its contents are compared each time, until that second is past.

use std::collections::BTreeMap;
use std::fs::{self, Metadata, ReadDir};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use super::PATH;
use super::recorder::{ALL, Recorder, despite_mode, is_absence};

pub struct Listing {
    /// When it began, in seconds.
    time: i64,
    found: BTreeMap<PathBuf, Metadata>,
}

impl Listing {
    /// The recorder must be held.
    pub fn of_all() -> io::Result<Self> {
        let mut listing = Self::empty();
        listing.add_tree(|folder| despite_mode(folder, |it| fs::read_dir(it))).map(|()| listing)
    }

    pub fn of_what_is_readable() -> Self {
        let mut listing = Self::empty();
        // What cannot be read looks as if it had been removed, and so is looked at again.
        let _ = listing.add_tree(|it| fs::read_dir(it).map_err(|_| io::ErrorKind::NotFound.into()));
        listing
    }

    /// How many files have changed in the last second or two.
    pub fn busy_files(&self) -> usize {
        self.found.values().filter(|it| it.is_file() && settled(it, self.time).is_none()).count()
    }

    fn empty() -> Self {
        Self { time: now(), found: BTreeMap::new() }
    }

    fn add_tree(&mut self, read: impl Fn(&Path) -> io::Result<ReadDir>) -> io::Result<()> {
        let mut waiting = vec![PathBuf::from(PATH)];
        while let Some(path) = waiting.pop() {
            let added = fs::symlink_metadata(&path).and_then(|metadata| {
                if metadata.is_dir() {
                    read(&path)?.try_for_each(|entry| entry.map(|it| waiting.push(it.path())))?;
                }
                self.found.insert(path, metadata);
                Ok(())
            });
            added.or_else(|error| if is_absence(&error) { Ok(()) } else { Err(error) })?;
        }
        Ok(())
    }
}

fn now() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs() as i64)
}

/// The time of the last change, if it is so long ago that any later change would give another time.
/// A write reads the clock before it waits for the file, so a second is allowed for that.
fn settled(metadata: &Metadata, now: i64) -> Option<i64> {
    Some(metadata.mtime().max(metadata.ctime())).filter(|changed| changed + 1 < now)
}

impl Recorder {
    /// This file may have been written to anywhere.
    pub fn suspect(&mut self, path: &Path) {
        let now = now();
        match fs::symlink_metadata(path) {
            Ok(metadata) => self.note_one(path, &metadata, now, true),
            Err(_) => self.touch(path, ALL),
        }
    }

    pub(super) fn note(&mut self, listing: &Listing) {
        self.note_each(listing, true);
    }

    /// Leaves the contents of busy files for later, since comparing them holds up their writers.
    pub(super) fn note_settled(&mut self, listing: &Listing) {
        self.note_each(listing, false);
    }

    fn note_each(&mut self, listing: &Listing, busy_too: bool) {
        let gone = self.index.entries.keys().filter(|path| !listing.found.contains_key(*path));
        for path in Vec::from_iter(gone.cloned()) {
            self.touch(&path, ALL);
        }
        for (path, metadata) in &listing.found {
            self.note_one(path, metadata, listing.time, busy_too);
        }
    }

    fn note_one(&mut self, path: &Path, metadata: &Metadata, now: i64, busy_too: bool) {
        let length = metadata.is_file().then_some(metadata.len());
        let known = self.index.contents(path).map(|it| it.length);
        // A file whose length has changed may be another file, unless the stand-ins have reported a
        // change to it. A listing that was made without the lock may be out of date, so the length
        // is then read again.
        let is_resized = known.is_some()
            && known != length
            && (busy_too
                || !self.has_hint(path)
                    && fs::symlink_metadata(path).is_ok_and(|it| Some(it.len()) != known));
        let (looks_same, seen) =
            match (self.provided.get_mut(path), self.index.entries.get_mut(path)) {
                (Some(provided), _) => (true, Some(&mut provided.seen)),
                (None, Some(entry)) => (
                    entry.mode == metadata.mode() & 0o7777
                        && entry.contents.as_ref().map(|it| it.length) == length,
                    entry.contents.as_mut().map(|it| &mut it.seen),
                ),
                (None, None) => (false, None),
            };
        let settled = settled(metadata, now);
        let may_differ = seen.is_some_and(|seen| match settled {
            Some(_) => std::mem::replace(seen, settled) != settled,
            None => busy_too,
        });
        if may_differ || !looks_same {
            self.touch(path, if may_differ || is_resized { ALL } else { 0..0 });
        }
    }
}
