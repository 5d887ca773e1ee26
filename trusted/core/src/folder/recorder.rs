//! Turns hints of where the folder may have changed into the changes that the journal lacks.
//!
//! What is recorded is read from the files, so a wrong hint costs time and no more.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use donjon_protocol::crypto::{Digest, Nonce};
use donjon_protocol::fault::Fault;

use super::index::{BLOCK, FolderIndex, fingerprint, footprint, moved_path, take_tree, tree};
use super::survey::Listing;
use super::{FolderChange, PATH, outgrown, too_busy};

/// The whole of a file.
pub const ALL: Range<u64> = 0..u64::MAX;
/// Paths are limited, so that any change fits into one record.
pub const MAX_PATH: usize = 64 << 10;
/// The most that is read at once, and that one change writes.
const RUN: usize = 64 * BLOCK;
/// How often a survey is repeated while writers that cannot be held back go on.
const ROUNDS: usize = 5;
/// The first round finds what has changed, and the second whether that goes on. Only later ones
/// spend memory on a copy of a whole file.
const ROUNDS_IN_PIECES: usize = 2;
/// A read may stop here, short of the file's end.
const MAX_READ: usize = 0x7fff_f000;
/// This much of the memory limit must stay free when a whole file is copied.
const HEADROOM: u64 = 48 << 20;

/// What was recorded as of a single moment: nothing, each file by itself, or the whole folder.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Consistency {
    None,
    EachFile,
    Folder,
}

/// What one look at the hinted paths has found.
#[derive(Default)]
struct Round {
    changed: BTreeSet<PathBuf>,
    /// Files that could have been written to between two reads.
    read_in_pieces: BTreeSet<PathBuf>,
}

/// Receives each change. It keeps the change even when it fails; a failure only asks the recorder
/// to stop.
pub type Emit<'a> = &'a mut dyn FnMut(FolderChange) -> Result<(), Fault>;

pub struct Recorder {
    /// The enclave's memory limit.
    memory: u64,
    /// What the journal adds up to, including all that has been emitted and the `moves`.
    pub(super) index: FolderIndex,
    /// Renamings are followed, so that what is renamed is not written again.
    moves: Vec<FolderChange>,
    /// The paths to look at, each with the parts of its contents that may have changed.
    hints: BTreeMap<PathBuf, Vec<Range<u64>>>,
    is_survey_due: bool,
    /// Memory that has been set aside since the last record.
    reserved: u64,
    /// Files that lie in the folder but belong to a deployment, which brings them at each boot.
    pub(super) provided: BTreeMap<PathBuf, DeployedFile>,
    /// The folders that were made for them, each before those in it.
    made_for_provided: Vec<PathBuf>,
}

pub(super) struct DeployedFile {
    digest: Digest,
    pub seen: Option<i64>,
}

impl Recorder {
    pub(super) fn new(memory: u64) -> Self {
        let (index, moves, hints, provided, made_for_provided) = Default::default();
        Self {
            memory,
            index,
            moves,
            hints,
            is_survey_due: false,
            reserved: 0,
            provided,
            made_for_provided,
        }
    }

    pub(super) fn resume(&mut self, index: FolderIndex) {
        self.index = index;
        // The workload now sees these, so later changes to them must not be passed over.
        let invented = self.index.entries.iter().filter(|(_, entry)| entry.is_invented);
        self.moves =
            invented.map(|(path, entry)| FolderChange::Mode(path.clone(), entry.mode)).collect();
        self.moves.iter().for_each(|change| self.index.apply(change));
    }

    /// These bytes may have changed, and so may the file's length and mode. The path may even name
    /// another file.
    pub fn touch(&mut self, path: &Path, range: Range<u64>) {
        match self.hints.get_mut(path) {
            Some(ranges) => match ranges.last_mut() {
                Some(last) if (last.start..=last.end).contains(&range.start) => {
                    last.end = last.end.max(range.end);
                }
                _ => ranges.push(range),
            },
            None => _ = self.hints.insert(path.into(), vec![range]),
        }
    }

    pub(super) fn has_hint(&self, path: &Path) -> bool {
        self.hints.contains_key(path)
    }

    pub fn rename(&mut self, from: &Path, to: &Path) {
        if self.index.entries.contains_key(from) {
            let folders = self.index.missing_folders(to.parent().unwrap_or(to));
            let mut changes: Vec<_> = folders.iter().flat_map(|it| self.making(it)).collect();
            changes.extend(self.removal(to));
            changes.push(FolderChange::Rename(from.into(), to.into()));
            changes.iter().for_each(|change| self.index.apply(change));
            self.moves.extend(changes);
            folders.iter().for_each(|folder| self.touch(folder, 0..0));
        } else {
            self.touch(to, ALL);
        }
        for (path, ranges) in take_tree(&mut self.hints, from) {
            self.hints.entry(moved_path(&path, from, to)).or_default().extend(ranges);
        }
    }

    fn removal(&self, path: &Path) -> Option<FolderChange> {
        self.index.entries.contains_key(path).then(|| FolderChange::Remove(path.into()))
    }

    fn making(&self, folder: &Path) -> Vec<FolderChange> {
        self.removal(folder).into_iter().chain([FolderChange::Directory(folder.into())]).collect()
    }

    /// Anything may have changed, so the next record looks at every file.
    pub fn survey_next(&mut self) {
        self.is_survey_due = true;
    }

    /// Sets memory aside for a file that is made, or whose buffer is replaced by a larger one.
    /// Some of the limit is kept back, so that a full folder still boots.
    pub fn reserve(&mut self, length: u64) -> bool {
        let memory = self.memory;
        let kept_back = (64 << 20).clamp(memory / 8, memory / 2);
        let wanted = self.reserved + footprint(length);
        let fits = self.index.footprint().saturating_add(wanted) <= memory - kept_back;
        self.reserved = if fits { wanted } else { self.reserved };
        fits
    }

    pub fn is_or_holds_provided(&self, path: &Path) -> bool {
        tree(&self.provided, path).next().is_some()
    }

    /// Puts a deployment's file in place, unless something of the workload's has its name.
    pub(crate) fn provide(&mut self, path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
        if path.exists() && !self.is_as_provided(path) {
            return Err(ErrorKind::AlreadyExists.into());
        }
        let missing = Vec::from_iter(path.ancestors().skip(1).take_while(|it| !it.exists()));
        self.made_for_provided.extend(missing.into_iter().rev().map(PathBuf::from));
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        // Made aside and then moved, for the workload may be reading the one before.
        let draft = path.with_file_name(format!(".donjon-{}", Nonce::random()));
        let mut file = File::options().write(true).create_new(true).mode(mode).open(&draft)?;
        let placed = file.write_all(bytes).and_then(|()| fs::rename(&draft, path));
        placed.inspect_err(|_| drop(fs::remove_file(&draft)))?;
        self.provided.insert(path.into(), DeployedFile { digest: Digest::of(bytes), seen: None });
        Ok(())
    }

    pub(crate) fn withdraw(&mut self, path: &Path) {
        if self.is_as_provided(path) && fs::remove_file(path).is_ok() {
            self.provided.remove(path);
        }
        self.remove_unused_folders();
    }

    /// Removes the folders that were made for a deployment's files and hold none any more. A folder
    /// that the workload has put something into stays, and becomes the workload's.
    pub(crate) fn remove_unused_folders(&mut self) {
        let made = std::mem::take(&mut self.made_for_provided).into_iter();
        let (used, unused): (Vec<_>, Vec<_>) = made.partition(|it| self.is_or_holds_provided(it));
        self.made_for_provided = used;
        for folder in unused.iter().rev().filter(|it| fs::remove_dir(it).is_ok()) {
            self.touch(folder, ALL);
        }
    }

    /// Whether this is a deployment's file, and unchanged. A file that was changed without the
    /// stand-ins seeing it belongs to the workload from then on.
    fn is_as_provided(&mut self, path: &Path) -> bool {
        let Some(provided) = self.provided.get(path) else { return false };
        let bytes = despite_mode(path, |path| fs::read(path));
        let is_same = bytes.is_ok_and(|bytes| Digest::of(&bytes) == provided.digest);
        if !is_same {
            self.provided.remove(path);
        }
        is_same
    }

    /// Emits the changes that have been hinted at. After a failure, the next call goes on.
    pub(super) fn record(&mut self, emit: Emit) -> Result<Consistency, Fault> {
        // Each move is emitted even after a failure, since the index has all of them already.
        let mut emitted = Ok(());
        std::mem::take(&mut self.moves).into_iter().for_each(|change| emitted = emit(change));
        emitted?;
        let consistency = match self.is_survey_due {
            true => self.survey(emit)?,
            false => self.follow_hints(false, emit).map(|_| Consistency::Folder)?,
        };
        (self.is_survey_due, self.reserved) = (consistency != Consistency::Folder, 0);
        Ok(consistency)
    }

    /// Compares all files, in rounds. If a round finds no change, the round before it saw the
    /// folder as of one moment. The same holds if only one file changed, that file was read in one
    /// piece, and the next round finds no change in any other file.
    fn survey(&mut self, emit: Emit) -> Result<Consistency, Fault> {
        let mut consistency = Consistency::None;
        let mut only_busy: Option<PathBuf> = None;
        for number in 0..ROUNDS {
            self.note(&Listing::of_all().map_err(unreadable)?);
            let put_off = only_busy.take().and_then(|path| self.hints.remove_entry(&path));
            let round = self.follow_hints(number >= ROUNDS_IN_PIECES, emit);
            self.hints.extend(put_off);
            let Round { mut changed, read_in_pieces } = round?;
            if changed.is_empty() {
                return Ok(Consistency::Folder);
            }
            let is_whole = changed.is_disjoint(&read_in_pieces);
            consistency = if is_whole { Consistency::EachFile } else { Consistency::None };
            only_busy = changed.pop_first().filter(|_| is_whole && changed.is_empty());
        }
        Ok(consistency)
    }

    /// Emits the whole folder. If `finish` succeeds too, that is all that the journal holds.
    pub(super) fn record_afresh<T>(
        &mut self,
        mut target: T,
        emit: impl Fn(&mut T, FolderChange) -> Result<(), Fault>,
        finish: impl FnOnce(T) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let provided = std::mem::take(&mut self.provided);
        let mut fresh = Self { provided, is_survey_due: true, ..Self::new(self.memory) };
        let recorded = fresh.record(&mut |change| emit(&mut target, change));
        let finished = recorded.and_then(|consistency| match consistency {
            Consistency::Folder => finish(target),
            _ => Err(too_busy()),
        });
        match finished {
            Ok(()) => {
                fresh.made_for_provided = std::mem::take(&mut self.made_for_provided);
                *self = fresh;
            }
            Err(_) => self.provided = fresh.provided,
        }
        finished
    }

    fn follow_hints(&mut self, in_one_piece: bool, emit: Emit) -> Result<Round, Fault> {
        let mut round = Round::default();
        // Removals come first, for they make room.
        let is_gone = |path: &&PathBuf| self.index.entries.contains_key(*path) && !path.exists();
        for path in Vec::from_iter(self.hints.keys().filter(is_gone).cloned()) {
            self.emit_all(self.removal(&path), emit)?;
            round.changed.insert(path);
        }
        while let Some((path, mut ranges)) = self.hints.pop_first() {
            let mut has_changed = false;
            let compared = self.compare(&path, &mut ranges, in_one_piece, &mut |change| {
                has_changed = true;
                emit(change)
            });
            let is_whole = compared.inspect_err(|_| _ = self.hints.insert(path.clone(), ranges))?;
            round.read_in_pieces.extend((!is_whole).then(|| path.clone()));
            round.changed.extend(has_changed.then_some(path));
        }
        Ok(round)
    }

    fn emit_all(
        &mut self,
        changes: impl IntoIterator<Item = FolderChange>,
        emit: Emit,
    ) -> Result<(), Fault> {
        changes.into_iter().try_for_each(|change| {
            self.index.apply(&change);
            emit(change)
        })
    }

    /// Emits the changes at one path. Returns whether it has read what is there as of one moment.
    fn compare(
        &mut self,
        path: &Path,
        ranges: &mut Vec<Range<u64>>,
        in_one_piece: bool,
        emit: Emit,
    ) -> Result<bool, Fault> {
        let found =
            if self.is_as_provided(path) { None } else { open(path).map_err(unreadable)? };
        let Some((metadata, file)) = found else {
            return self.emit_all(self.removal(path), emit).map(|()| true);
        };
        if path.as_os_str().len() > MAX_PATH {
            return Err(Fault::failed(format!("a path in {PATH} is longer than 64K; shorten it")));
        }
        let folder = if file.is_some() { path.parent().unwrap_or(path) } else { path };
        for folder in self.index.missing_folders(folder) {
            if folder != path {
                self.touch(folder, 0..0);
            }
            self.emit_all(self.making(folder), emit)?;
        }
        let mut is_whole = true;
        if let Some(file) = file {
            let taken = self.index.footprint().saturating_add(HEADROOM);
            let room = self.memory.saturating_sub(taken);
            let copy = if in_one_piece { read_at_once(&file, room) } else { Ok(None) };
            if let Some(copy) = copy.map_err(unreadable)? {
                let read = |bytes: &mut [u8], offset: u64| (&copy[offset as usize..]).read(bytes);
                ranges.push(ALL);
                self.compare_file(path, read, copy.len() as u64, ranges, emit)?;
            } else {
                let read = |bytes: &mut [u8], offset| file.read_at(bytes, offset);
                self.compare_file(path, read, metadata.len(), ranges, emit)?;
                is_whole = false;
            }
        }
        let mode = metadata.mode() & 0o7777;
        let differs = self.index.entries[path].mode != mode;
        self.emit_all(differs.then(|| FolderChange::Mode(path.into(), mode)), emit)
            .map(|()| is_whole)
    }

    fn compare_file(
        &mut self,
        path: &Path,
        read_at: impl Fn(&mut [u8], u64) -> io::Result<usize>,
        length: u64,
        ranges: &mut Vec<Range<u64>>,
        emit: Emit,
    ) -> Result<(), Fault> {
        let known = self.index.contents(path).map(|it| it.length);
        let growth = footprint(length).saturating_sub(known.map_or(0, footprint));
        if growth > 0 && self.index.footprint() + growth > self.memory {
            return Err(outgrown());
        }
        if known != Some(length) {
            ranges.push(known.unwrap_or(0).min(length).saturating_sub(1)..length);
        }
        match known {
            None => {
                let made = [self.removal(path), Some(FolderChange::Resize(path.into(), 0))];
                self.emit_all(made.into_iter().flatten(), emit)?;
            }
            Some(known) if known > length => {
                self.emit_all([FolderChange::Resize(path.into(), length)], emit)?;
            }
            Some(_) => {}
        }
        ranges.sort_by_key(|range| range.start);
        let mut done = 0;
        for range in ranges.iter().filter(|range| range.start < range.end.min(length)) {
            let start = done.max(range.start - range.start % BLOCK as u64);
            done = done.max(range.end.min(length).next_multiple_of(BLOCK as u64));
            for offset in (start..done).step_by(RUN) {
                let size = RUN.min((done.min(length) - offset) as usize);
                let mut bytes = vec![0; size.next_multiple_of(BLOCK)];
                // The read is short only if an unseen writer has cut the file, which a survey will
                // find.
                read_at(&mut bytes[..size], offset).map_err(unreadable)?;
                self.compare_blocks(path, offset, &bytes, size, emit)?;
            }
        }
        let has_hole_at_end = self.index.contents(path).is_some_and(|it| it.length < length);
        self.emit_all(has_hole_at_end.then(|| FolderChange::Resize(path.into(), length)), emit)
    }

    /// `bytes` are whole blocks, of which `size` bytes belong to the file.
    fn compare_blocks(
        &mut self,
        path: &Path,
        offset: u64,
        bytes: &[u8],
        size: usize,
        emit: Emit,
    ) -> Result<(), Fault> {
        let contents = self.index.contents(path).expect("it has been made");
        let mut runs: Vec<Range<usize>> = Vec::new();
        for (block, start) in bytes.as_chunks::<BLOCK>().0.iter().zip((0..).step_by(BLOCK)) {
            let number = (offset as usize + start) / BLOCK;
            let (known, found) = (contents.fingerprint(number), fingerprint(block));
            if known == found {
                continue;
            }
            contents.set_fingerprint(number, found);
            // Of a block that was only appended to, just the new bytes are written.
            let old = (contents.length as usize).saturating_sub(number * BLOCK);
            let is_appended = (1..BLOCK).contains(&old) && {
                let mut before = *block;
                before[old..].fill(0);
                fingerprint(&before) == known
            };
            let changed = start + if is_appended { old } else { 0 }..size.min(start + BLOCK);
            match runs.last_mut() {
                Some(run) if run.end == changed.start => run.end = changed.end,
                _ => runs.push(changed),
            }
        }
        // Each is emitted even after a failure, for its fingerprints are set.
        let mut emitted = Ok(());
        for run in runs {
            let at = offset + run.start as u64;
            emitted = self
                .emit_all([FolderChange::Write(path.into(), at, bytes[run].to_vec().into())], emit);
        }
        emitted
    }
}

/// Reads a file with one system call, during which no write can come between. Returns `None` if the
/// file takes more than `room`.
fn read_at_once(file: &File, room: u64) -> io::Result<Option<Vec<u8>>> {
    let mut slack = RUN as u64;
    loop {
        let (size, mut bytes) = (file.metadata()?.len().saturating_add(slack), Vec::new());
        if size > room || bytes.try_reserve_exact(size as usize).is_err() {
            return Ok(None);
        }
        let length = rustix::io::pread(file, rustix::buffer::spare_capacity(&mut bytes), 0)?;
        if length >= MAX_READ {
            return Ok(None);
        } else if length < size as usize {
            return Ok(Some(bytes));
        }
        slack *= 4;
    }
}

/// Returns the metadata of a folder, or that of a file along with the open file. Nothing else is
/// stored.
fn open(path: &Path) -> io::Result<Option<(Metadata, Option<File>)>> {
    let opened = fs::symlink_metadata(path).and_then(|metadata| {
        if !metadata.is_file() {
            return Ok(metadata.is_dir().then_some((metadata, None)));
        }
        let file = despite_mode(path, |path| File::open(path))?;
        Ok(Some((file.metadata()?, Some(file))))
    });
    opened.or_else(|error| if is_absence(&error) { Ok(None) } else { Err(error) })
}

pub(super) fn is_absence(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}

/// Opens a path even if the workload has given it a mode that forbids that. The recorder must be
/// held.
pub fn despite_mode<T>(path: &Path, open: impl Fn(&Path) -> io::Result<T>) -> io::Result<T> {
    match open(path) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            let mode = fs::metadata(path)?.mode();
            set_mode(path, mode | 0o700)?;
            let opened = open(path);
            set_mode(path, mode).and(opened)
        }
        opened => opened,
    }
}

/// Gramine's `chmod` takes no long path, and Linux's `fchmod` no descriptor that is only a path.
pub(super) fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    let mut options = File::options();
    options.read(true).custom_flags(rustix::fs::OFlags::PATH.bits() as i32);
    let permissions = Permissions::from_mode(mode);
    let by_descriptor = options.open(path)?.set_permissions(permissions.clone());
    by_descriptor.or_else(|_| fs::set_permissions(path, permissions))
}

/// The host may see this fault, so it names no file.
fn unreadable(error: io::Error) -> Fault {
    Fault::failed(format!("a file in {PATH} cannot be read back: {error}"))
}
