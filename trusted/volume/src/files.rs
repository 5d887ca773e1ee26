//! What the workload sees and may do: the tree, within its capacity, under the provided files.

use std::sync::Arc;

use donjon_tree::{Change, Edit, Kind, Node, Number, Place, ROOT, Result, Time, Tree};
use rustix::fs::{FallocateFlags, RenameFlags};
use rustix::io::Errno;

use crate::backlog::Backlog;
use crate::provided::{Provided, is_provided};

const SET_GROUP: u16 = 0o2000;
/// A listing gives `.` and `..` first, then the tree's entries, and then the provided files.
const OWN_POSITIONS: u64 = 2;
const PROVIDED_POSITIONS: u64 = 1 << 62;

pub struct Files {
    tree: Tree,
    provided: Provided,
    capacity: u64,
    backlog: Arc<Backlog>,
}

impl Files {
    pub fn new(tree: Tree, capacity: u64, backlog: Arc<Backlog>) -> Self {
        let numbers: Vec<_> = tree.nodes().map(|(number, _)| number).collect();
        let mut files = Self { tree, provided: Provided::default(), capacity, backlog };
        // The last boot may have ended with temporary files open.
        numbers.into_iter().for_each(|number| files.release(number, 0));
        files
    }

    pub fn tree(&self) -> &Tree {
        &self.tree
    }

    pub fn free(&self) -> u64 {
        self.capacity.saturating_sub(self.tree.used())
    }

    pub fn find(&self, place: &Place) -> Result<Option<Number>> {
        Ok(self.provided.find(place.directory, &place.name).or(self.tree.find(place)?))
    }

    /// Shows `visit` each entry past a position, with its own position, while it gives true.
    pub fn list(
        &self,
        number: Number,
        after: u64,
        mut visit: impl FnMut(u64, &[u8], Number, &Node) -> bool,
    ) -> Result<()> {
        let node = self.tree.node(number)?;
        let directory = node.directory()?;
        let dots = [(1, &b"."[..], number), (2, b"..", directory.parent)];
        let own = directory.entries.after(after.saturating_sub(OWN_POSITIONS));
        let own = own.filter(|(_, name, _)| self.provided.find(number, name).is_none());
        let provided = self.provided.entries(number).into_iter();
        let provided = provided.flat_map(|it| it.after(after.saturating_sub(PROVIDED_POSITIONS)));
        let entries = (dots.into_iter().filter(|(position, ..)| *position > after))
            .chain(own.map(|(position, name, it)| (position + OWN_POSITIONS, name, it)))
            .chain(provided.map(|(position, name, it)| (position + PROVIDED_POSITIONS, name, it)));
        for (position, name, number) in entries {
            if !visit(position, name, number, self.tree.node(number)?) {
                break;
            }
        }
        Ok(())
    }

    /// The kernel is about to learn of this node, and will [`Files::release`] it.
    pub fn retain(&mut self, number: Number) -> Result<&Node> {
        self.tree.retain(number)
    }

    pub fn release(&mut self, number: Number, references: u64) {
        self.tree.release(number, references);
        if self.tree.is_abandoned(number) {
            let _ = self.record(Time::now(), Edit::Discard(number));
        }
    }

    /// Without a place, it makes a file for `O_TMPFILE`.
    pub fn create(&mut self, place: Option<Place>, kind: Kind, mut mode: u16) -> Result<Number> {
        let number = self.tree.next_number();
        let Some(place) = place else {
            return self.edit([Edit::Create(number, kind, mode)]).map(|()| number);
        };
        if self.find(&place)?.is_some() {
            return Err(Errno::EXIST);
        }
        if matches!(kind, Kind::Directory) {
            mode |= self.tree.node(place.directory)?.mode & SET_GROUP;
        }
        self.edit([Edit::Create(number, kind, mode), Edit::Link(number, place)]).map(|()| number)
    }

    pub fn link(&mut self, number: Number, place: Place) -> Result<()> {
        match self.find(&place)? {
            Some(_) => Err(Errno::EXIST),
            None if is_provided(number) => Err(Errno::ROFS),
            None => self.edit([Edit::Link(number, place)]),
        }
    }

    /// The kernel has checked that it is a directory for `rmdir`, and none for `unlink`.
    pub fn remove(&mut self, place: Place) -> Result<()> {
        self.find_movable(&place)?;
        self.edit([Edit::Unlink(place)])
    }

    pub fn rename(&mut self, from: Place, to: Place, flags: RenameFlags) -> Result<()> {
        self.find_movable(&from)?;
        let is_taken = self.find_movable(&to)?.is_some();
        match flags {
            RenameFlags::EXCHANGE => self.edit([Edit::Exchange(from, to)]),
            RenameFlags::NOREPLACE if is_taken => Err(Errno::EXIST),
            _ if RenameFlags::NOREPLACE.contains(flags) => self.edit([Edit::Rename(from, to)]),
            _ => Err(Errno::INVAL),
        }
    }

    fn find_movable(&self, place: &Place) -> Result<Option<Number>> {
        match self.find(place)? {
            Some(number) if self.provided.is_or_holds_one(number) => Err(Errno::ROFS),
            found => Ok(found),
        }
    }

    pub fn allocate(
        &mut self,
        file: Number,
        start: u64,
        end: u64,
        flags: FallocateFlags,
    ) -> Result<()> {
        let (punch, allocate) = (Edit::Punch(file, start, end), Edit::Allocate(file, start, end));
        let mut edits = match flags - FallocateFlags::KEEP_SIZE {
            FallocateFlags::PUNCH_HOLE => vec![punch],
            FallocateFlags::ZERO_RANGE => vec![punch, allocate],
            other if other.is_empty() => vec![allocate],
            _ => return Err(Errno::OPNOTSUPP),
        };
        let is_longer = end > self.tree.node(file)?.contents()?.length();
        if is_longer && !flags.contains(FallocateFlags::KEEP_SIZE) {
            edits.push(Edit::Resize(file, end));
        }
        self.edit(edits)
    }

    /// Makes the edits of one request, if there is room for all of them.
    pub fn edit(&mut self, edits: impl AsRef<[Edit]> + IntoIterator<Item = Edit>) -> Result<()> {
        let mut free = self.free();
        for edit in edits.as_ref() {
            if edit.subject().is_some_and(is_provided) {
                return Err(Errno::ROFS);
            }
            free = free.checked_sub(self.tree.cost(edit)?).ok_or(Errno::NOSPC)?;
        }
        let time = Time::now();
        edits.into_iter().try_for_each(|edit| self.record(time, edit))
    }

    fn record(&mut self, time: Time, edit: Edit) -> Result<()> {
        self.tree.apply(time, &edit)?;
        if edit.subject().is_none_or(|it| self.tree.node(it).is_ok_and(Node::is_journalled)) {
            self.backlog.push(Change::Edit(time, edit));
        }
        Ok(())
    }

    /// Adds to `changed` the names that now mean something else, even if it fails.
    ///
    /// It counts against the capacity but is not refused for it, or a workload that has filled the
    /// folder could not be replaced.
    pub fn provide(
        &mut self,
        path: &str,
        contents: &[u8],
        mode: u16,
        changed: &mut Vec<Place>,
    ) -> Result<()> {
        let mut names = path.split('/').filter(|name| !["", "."].contains(name)).map(str::as_bytes);
        let name = names.next_back().ok_or(Errno::INVAL)?;
        let (time, mut directory, mut above) = (Time::now(), ROOT, Vec::new());
        for name in names {
            let place = Place::new(directory, name);
            let found = self.find(&place)?;
            directory = found.unwrap_or(self.tree.next_number());
            if found.is_none() {
                self.record(time, Edit::Create(directory, Kind::Directory, 0o755))?;
                self.record(time, Edit::Link(directory, place.clone()))?;
                changed.push(place);
            }
            above.push(directory);
        }
        let place = Place::new(directory, name);
        if self.find(&place)?.is_some_and(|it| self.tree.node(it).is_ok_and(Node::is_directory)) {
            return Err(Errno::ISDIR);
        }
        let file = self.tree.add_transient(contents, mode, time);
        if let Some(earlier) = self.provided.insert(&place, file, above) {
            self.tree.release(earlier, 1);
        }
        changed.push(place);
        Ok(())
    }

    /// Gives the names that now mean something else.
    pub fn withdraw_all(&mut self) -> Vec<Place> {
        let (places, files): (_, Vec<_>) = std::mem::take(&mut self.provided).all().unzip();
        files.into_iter().for_each(|file| self.tree.release(file, 1));
        places
    }
}
