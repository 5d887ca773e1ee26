//! What the journal adds up to: each file's mode and length, and a fingerprint of each block.

use std::collections::BTreeMap;
use std::ops::Bound::{Included, Unbounded};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use donjon_protocol::crypto::Secret;

use super::{FolderChange, PATH};

pub const BLOCK: usize = 4096;
/// Roughly the memory that Gramine takes for one name.
const ENTRY: u64 = 1024;

pub type Fingerprint = u128;
/// The fingerprint of a block of zeros.
pub const BLANK: Fingerprint = 0;
const UNKNOWN: Fingerprint = Fingerprint::MAX;

/// The block's GMAC, which is several times as fast as a hash. One nonce will do, since no result
/// leaves the enclave's memory.
pub fn fingerprint(block: &[u8; BLOCK]) -> Fingerprint {
    static KEY: LazyLock<LessSafeKey> = LazyLock::new(|| {
        LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &Secret::random().0).expect("32 bytes"))
    });
    if *block == [0; BLOCK] {
        return BLANK;
    }
    let nonce = Nonce::assume_unique_for_key([0; 12]);
    let tag = KEY.seal_in_place_separate_tag(nonce, Aad::from(block), &mut []);
    Fingerprint::from_le_bytes(tag.expect("a block is short").as_ref().try_into().expect("a tag"))
}

/// The memory that a file takes. Gramine has no holes, and doubles a file's buffer as it grows.
pub fn footprint(length: u64) -> u64 {
    ENTRY + length.min(1 << 48).next_power_of_two()
}

pub struct IndexEntry {
    pub mode: u32,
    /// A folder has none.
    pub contents: Option<FileContents>,
    /// See [`FolderChange`].
    pub is_invented: bool,
}

#[derive(Default)]
pub struct FileContents {
    /// Files are numbered in the order in which the journal made them. A renaming keeps the number.
    pub number: u64,
    pub length: u64,
    /// Blocks past its end are blank. The last is padded with zeros.
    fingerprints: Vec<Fingerprint>,
    /// The file's time of change when it was last looked at. It is set only once that time is so
    /// far past that any later change gives another.
    pub seen: Option<i64>,
}

impl FileContents {
    pub fn fingerprint(&self, block: usize) -> Fingerprint {
        self.fingerprints.get(block).copied().unwrap_or(BLANK)
    }

    pub fn set_fingerprint(&mut self, block: usize, fingerprint: Fingerprint) {
        self.fingerprints.resize(self.fingerprints.len().max(block + 1), BLANK);
        self.fingerprints[block] = fingerprint;
    }

    fn resize(&mut self, length: u64) {
        if length < self.length {
            self.fingerprints.truncate(length.div_ceil(BLOCK as u64) as usize);
            if let Some(cut) = self.fingerprints.get_mut(length as usize / BLOCK) {
                *cut = UNKNOWN;
            }
        }
        self.length = length;
    }
}

impl IndexEntry {
    fn footprint(&self) -> u128 {
        footprint(self.contents.as_ref().map_or(0, |it| it.length)).into()
    }
}

pub struct FolderIndex {
    /// Paths compare by their components, so a folder is followed by all that is in it.
    pub entries: BTreeMap<PathBuf, IndexEntry>,
    files_made: u64,
    footprint: u128,
}

impl Default for FolderIndex {
    fn default() -> Self {
        let root = IndexEntry { mode: 0o700, contents: None, is_invented: false };
        Self { entries: [(PATH.into(), root)].into(), files_made: 0, footprint: 0 }
    }
}

impl FolderIndex {
    pub fn footprint(&self) -> u64 {
        self.footprint.try_into().unwrap_or(u64::MAX)
    }

    pub fn contents(&mut self, path: &Path) -> Option<&mut FileContents> {
        self.entries.get_mut(path)?.contents.as_mut()
    }

    /// Whether it is a renaming that must not be followed. See [`FolderChange`].
    pub fn passes_over(&self, change: &FolderChange) -> bool {
        let FolderChange::Rename(from, to) = change else { return false };
        self.entries.get(from).is_none_or(|moved| match moved.is_invented {
            true => self.entries.get(to).is_some_and(|it| !it.is_invented),
            false => !self.has_known_folder(to),
        })
    }

    fn has_known_folder(&self, path: &Path) -> bool {
        let folder = path.parent().and_then(|it| self.entries.get(it));
        folder.is_some_and(|it| it.contents.is_none() && !it.is_invented)
    }

    fn set_known(&mut self, path: &Path) {
        self.entries.get_mut(path).into_iter().for_each(|it| it.is_invented = false);
    }

    /// No change is refused. The fingerprints of what is written are the caller's to set.
    pub fn apply(&mut self, change: &FolderChange) {
        let is_inside = |path: &Path| path.parent().is_some_and(|it| it.starts_with(PATH));
        match change {
            FolderChange::Resize(path, length) if is_inside(path) => self.resize(path, |_| *length),
            FolderChange::Write(path, offset, bytes) if is_inside(path) => {
                self.resize(path, |length| length.max(offset.saturating_add(bytes.len() as u64)));
            }
            FolderChange::Directory(path) if is_inside(path) => {
                self.make_folders(path);
                path.ancestors().for_each(|folder| self.set_known(folder));
            }
            FolderChange::Rename(from, to)
                if is_inside(from)
                    && is_inside(to)
                    && !(from.starts_with(to) || to.starts_with(from))
                    && !self.passes_over(change) =>
            {
                self.remove(to);
                self.make_folders(to.parent().unwrap_or(to));
                let moved = take_tree(&mut self.entries, from);
                self.entries
                    .extend(moved.map(|(path, entry)| (moved_path(&path, from, to), entry)));
            }
            FolderChange::Remove(path) if is_inside(path) => self.remove(path),
            FolderChange::Remove(path) if path == Path::new(PATH) => {
                *self = Self { files_made: self.files_made, ..Self::default() };
            }
            FolderChange::LooseMode(path, mode) => {
                if let Some(entry) = self.entries.get_mut(path) {
                    entry.mode =
                        mode & 0o7777 | if entry.contents.is_some() { 0o600 } else { 0o700 };
                }
            }
            FolderChange::Mode(path, mode) => {
                self.entries.get_mut(path).into_iter().for_each(|it| it.mode = mode & 0o7777);
                self.set_known(path);
            }
            _ => {}
        }
    }

    fn resize(&mut self, path: &Path, length: impl FnOnce(u64) -> u64) {
        if self.contents(path).is_none() {
            self.make_folders(path.parent().unwrap_or(path));
            self.files_made += 1;
            let contents = FileContents { number: self.files_made, ..FileContents::default() };
            self.replace(
                path,
                IndexEntry { mode: 0o644, contents: Some(contents), is_invented: true },
            );
        }
        if self.has_known_folder(path) {
            self.set_known(path);
        }
        let contents = self.contents(path).expect("made above");
        let (before, after) = (contents.length, length(contents.length));
        contents.resize(after);
        self.footprint += u128::from(footprint(after));
        self.footprint -= u128::from(footprint(before));
    }

    fn make_folders(&mut self, path: &Path) {
        for folder in self.missing_folders(path) {
            self.replace(folder, IndexEntry { mode: 0o755, contents: None, is_invented: true });
        }
    }

    /// Those of this path and its ancestors that are not folders yet, the topmost first.
    pub fn missing_folders<'a>(&self, path: &'a Path) -> Vec<&'a Path> {
        let is_missing = |it: &&Path| self.entries.get(*it).is_none_or(|it| it.contents.is_some());
        let mut missing: Vec<_> = path.ancestors().take_while(is_missing).collect();
        missing.reverse();
        missing
    }

    fn replace(&mut self, path: &Path, entry: IndexEntry) {
        self.remove(path);
        self.footprint += entry.footprint();
        self.entries.insert(path.into(), entry);
    }

    fn remove(&mut self, path: &Path) {
        let removed = take_tree(&mut self.entries, path);
        self.footprint -= removed.map(|(_, entry)| entry.footprint()).sum::<u128>();
    }
}

/// The keys that are `top` or lie under it.
pub fn tree<'a, T>(
    map: &'a BTreeMap<PathBuf, T>,
    top: &'a Path,
) -> impl Iterator<Item = &'a PathBuf> {
    let from_top = map.range::<Path, _>((Included(top), Unbounded));
    from_top.map(|(path, _)| path).take_while(move |path| path.starts_with(top))
}

pub fn take_tree<T>(
    map: &mut BTreeMap<PathBuf, T>,
    top: &Path,
) -> std::vec::IntoIter<(PathBuf, T)> {
    let paths: Vec<_> = tree(map, top).cloned().collect();
    Vec::from_iter(paths.iter().filter_map(|path| map.remove_entry(path))).into_iter()
}

/// Where `path` is after `from` has been renamed.
pub fn moved_path(path: &Path, from: &Path, to: &Path) -> PathBuf {
    match path.strip_prefix(from) {
        Ok(rest) => to.components().chain(rest.components()).collect(),
        Err(_) => path.into(),
    }
}

#[cfg(test)]
mod tests {
    use donjon_protocol::encoding::{decode, encode};

    use super::*;

    fn outline(changes: &[FolderChange]) -> Vec<String> {
        let mut index = FolderIndex::default();
        changes.iter().for_each(|change| index.apply(change));
        let counted: u128 = index.entries.values().skip(1).map(IndexEntry::footprint).sum();
        assert_eq!(index.footprint, counted);
        let line = |(path, entry): (&PathBuf, &IndexEntry)| {
            let parent = &index.entries[path.parent().unwrap()];
            assert!(parent.contents.is_none());
            let length = entry.contents.as_ref().map(|it| it.length);
            format!("{} {:o} {length:?}", path.display(), entry.mode)
        };
        index.entries.iter().skip(1).map(line).collect()
    }

    #[test]
    fn a_journal_that_missed_changes_adds_up() {
        let changes = [
            FolderChange::Resize("/data/a".into(), 5),
            FolderChange::Directory("/data/a".into()),
            FolderChange::Write("/data/a/unseen/f".into(), 3, vec![1].into()),
            FolderChange::Mode("/data/a/unseen/f".into(), 0o400),
            FolderChange::Directory("/data/b/c".into()),
            FolderChange::Rename("/data/a/unseen/f".into(), "/data/b".into()),
            FolderChange::Rename("/data/gone".into(), "/data/b".into()),
            FolderChange::Resize("/data/a".into(), 1),
            FolderChange::Resize("/elsewhere".into(), 1),
        ];
        assert_eq!(outline(&changes), ["/data/a 644 Some(1)", "/data/b 400 Some(4)"]);
    }

    #[test]
    fn any_changes_can_be_stored_and_leave_a_tree() {
        use std::os::unix::ffi::OsStringExt;
        let mut seed = 1u64;
        let mut below = |limit: u64| {
            seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (seed >> 33) % limit
        };
        for _ in 0..200 {
            let mut change = || {
                let [path, other] = [(); 2].map(|()| {
                    let name = |byte| std::ffi::OsString::from_vec(vec![byte]);
                    let steps = (0..below(4)).map(|_| name(b"ab\xff"[below(3) as usize]));
                    Path::new(PATH).join(PathBuf::from_iter(steps))
                });
                match below(7) {
                    0 => FolderChange::Resize(path, u64::MAX >> below(64)),
                    1 => FolderChange::Write(path, u64::MAX >> below(64), vec![1].into()),
                    2 => FolderChange::Directory(path),
                    3 => FolderChange::Rename(path, other),
                    4 => FolderChange::Remove(path),
                    5 => FolderChange::LooseMode(path, below(0o10000) as u32),
                    _ => FolderChange::Mode(path, below(0o10000) as u32),
                }
            };
            let changes: Vec<_> = (0..30).map(|_| change()).collect();
            assert!(changes.iter().all(|it| encode(it).len() <= it.size()));
            let decoded: Vec<FolderChange> = decode(&encode(&changes)).unwrap();
            assert_eq!(outline(&decoded), outline(&changes));
        }
    }
}
