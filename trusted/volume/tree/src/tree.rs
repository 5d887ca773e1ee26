//! The nodes, and what each edit does to them.

use std::collections::BTreeMap;
use std::ops::Range;

use rustix::io::Errno;

use crate::{
    Body, Contents, Edit, FIRST_TRANSIENT, Kind, MAX_NAME, Node, Number, PAGE, Place, ROOT, Result,
    Time,
};

// What each part takes in memory, with the maps that hold it and the longest name.
const NODE_COST: u64 = 640;
const NAME_COST: u64 = 384;
const PAGE_COST: u64 = PAGE + 64;

/// Nothing here recurses, for a tree may be of any depth.
#[derive(Clone)]
pub struct Tree {
    nodes: BTreeMap<Number, Node>,
    /// Above all that have been used.
    next: Number,
    next_transient: Number,
    pages: u64,
    /// The cost of all but the pages.
    metadata: u64,
}

impl Tree {
    /// What an empty file with one name adds to [`Tree::used`].
    pub const FILE_COST: u64 = NODE_COST + NAME_COST;

    pub fn new(time: Time) -> Self {
        let root =
            Node { names: 1, awaits_name: false, ..Node::new(&Kind::Directory, 0o755, time) };
        let nodes = [(ROOT, root)].into();
        Self { nodes, next: ROOT + 1, next_transient: FIRST_TRANSIENT, pages: 0, metadata: 0 }
    }

    pub fn node(&self, number: Number) -> Result<&Node> {
        self.nodes.get(&number).ok_or(Errno::NOENT)
    }

    fn node_mut(&mut self, number: Number) -> Result<&mut Node> {
        self.nodes.get_mut(&number).ok_or(Errno::NOENT)
    }

    pub fn nodes(&self) -> impl ExactSizeIterator<Item = (Number, &Node)> {
        self.nodes.iter().map(|(number, node)| (*number, node))
    }

    /// The number for the next [`Edit::Create`].
    pub fn next_number(&self) -> Number {
        self.next
    }

    /// The memory that it takes, in bytes.
    pub fn used(&self) -> u64 {
        self.metadata + self.pages * PAGE_COST
    }

    /// The part of that which is the files' contents.
    pub fn used_by_contents(&self) -> u64 {
        self.pages * PAGE
    }

    /// The most that an edit would add to [`Tree::used`].
    pub fn cost(&self, edit: &Edit) -> Result<u64> {
        let (node, range) = match edit {
            Edit::Create(_, Kind::Symlink(target), _) => return Ok(NODE_COST + target.len() as u64),
            Edit::Create(..) => return Ok(NODE_COST),
            Edit::Link(..) => return Ok(NAME_COST),
            Edit::Write(node, at, bytes) => {
                (node, span(*at, at.saturating_add(bytes.len() as u64)))
            }
            Edit::Allocate(node, start, end) => (node, span(*start, *end)),
            _ => return Ok(0),
        };
        Ok(self.node(*node)?.contents()?.pages_missing(range?) * PAGE_COST)
    }

    /// What has this name. Fails if nothing could have it.
    pub fn find(&self, place: &Place) -> Result<Option<Number>> {
        let (node, name) = (self.node(place.directory)?, &place.name[..]);
        let entries = &node.directory()?.entries;
        match name {
            _ if node.names == 0 => Err(Errno::NOENT),
            _ if name.len() > MAX_NAME => Err(Errno::NAMETOOLONG),
            b"" | b"." | b".." => Err(Errno::INVAL),
            _ if name.contains(&b'/') || name.contains(&0) => Err(Errno::INVAL),
            _ => Ok(entries.get(name)),
        }
    }

    fn existing(&self, place: &Place) -> Result<Number> {
        self.find(place)?.ok_or(Errno::NOENT)
    }

    /// Keeps a node in memory, even if it loses its names, until [`Tree::release`].
    pub fn retain(&mut self, number: Number) -> Result<&Node> {
        let node = self.node_mut(number)?;
        node.references += 1;
        Ok(node)
    }

    pub fn release(&mut self, number: Number, references: u64) {
        if let Ok(node) = self.node_mut(number) {
            node.references = node.references.saturating_sub(references);
            self.collect(number);
        }
    }

    /// Whether a node never got a name, and nothing is left that could give it one.
    pub fn is_abandoned(&self, number: Number) -> bool {
        self.node(number).is_ok_and(|node| node.awaits_name && node.references == 0)
    }

    /// Adds a file that is no part of the journal. It is retained once, and can get no name.
    pub fn add_transient(&mut self, bytes: &[u8], mode: u16, time: Time) -> Number {
        let (number, mut contents) = (self.next_transient, Contents::default());
        contents.write(0, bytes);
        self.next_transient += 1;
        let (body, file) = (Body::File(contents), Node::new(&Kind::File, mode, time));
        self.insert(number, Node { body, awaits_name: false, references: 1, ..file });
        number
    }

    /// Makes all of an edit, or fails and changes nothing.
    pub fn apply(&mut self, time: Time, edit: &Edit) -> Result<()> {
        match *edit {
            Edit::Create(number, ref kind, mode) => {
                if number == 0 || number >= FIRST_TRANSIENT || self.nodes.contains_key(&number) {
                    return Err(Errno::INVAL);
                }
                self.next = self.next.max(number + 1);
                self.insert(number, Node::new(kind, mode, time));
                Ok(())
            }
            Edit::Discard(number) => {
                self.node_mut(number)?.awaits_name = false;
                self.collect(number);
                Ok(())
            }
            Edit::Link(number, ref place) => self.link(time, number, place),
            Edit::Unlink(ref place) => {
                self.check_empty(self.existing(place)?)?;
                self.set_entry(time, place, None)
            }
            Edit::Rename(ref from, ref to) => self.rename(time, from, to),
            Edit::Exchange(ref one, ref other) => self.exchange(time, one, other),
            Edit::Write(number, offset, ref bytes) => {
                span(offset, offset.saturating_add(bytes.len() as u64))?;
                self.edit_contents(time, number, |it| it.write(offset, bytes))
            }
            Edit::Resize(number, length) => {
                span(0, length)?;
                self.edit_contents(time, number, |it| it.resize(length))
            }
            Edit::Allocate(number, start, end) => {
                let range = span(start, end)?;
                self.edit_contents(time, number, |it| it.allocate(range))
            }
            Edit::Punch(number, start, end) => {
                let range = span(start, end)?;
                self.edit_contents(time, number, |it| it.punch(range))
            }
            Edit::Attributes { node, mode, accessed, modified } => {
                let node = self.node_mut(node)?;
                node.mode = mode.unwrap_or(node.mode) & 0o7777;
                node.accessed = accessed.unwrap_or(node.accessed);
                node.modified = modified.unwrap_or(node.modified);
                node.changed = time;
                Ok(())
            }
        }
    }

    fn edit_contents(
        &mut self,
        time: Time,
        number: Number,
        edit: impl FnOnce(&mut Contents),
    ) -> Result<()> {
        let node = self.nodes.get_mut(&number).ok_or(Errno::NOENT)?;
        let Body::File(contents) = &mut node.body else { return node.contents().map(drop) };
        self.pages -= contents.page_count();
        edit(contents);
        self.pages += contents.page_count();
        node.touch(time);
        Ok(())
    }

    fn link(&mut self, time: Time, number: Number, place: &Place) -> Result<()> {
        let node = self.node(number)?;
        match self.find(place)? {
            Some(_) => Err(Errno::EXIST),
            None if !node.is_journalled() => Err(Errno::NOENT),
            None if node.is_directory() && node.names > 0 => Err(Errno::PERM),
            None if node.names >= i32::MAX as u32 => Err(Errno::MLINK),
            None => self.set_entry(time, place, Some(number)),
        }
    }

    fn rename(&mut self, time: Time, from: &Place, to: &Place) -> Result<()> {
        let (moved, replaced) = (self.existing(from)?, self.find(to)?);
        if replaced == Some(moved) {
            return Ok(());
        }
        self.check_move(moved, to)?;
        if let Some(replaced) = replaced {
            match (self.node(moved)?.is_directory(), self.node(replaced)?.is_directory()) {
                (true, false) => return Err(Errno::NOTDIR),
                (false, true) => return Err(Errno::ISDIR),
                _ => self.check_empty(replaced)?,
            }
        }
        self.set_entry(time, to, Some(moved))?;
        self.set_entry(time, from, None)
    }

    fn exchange(&mut self, time: Time, one: &Place, other: &Place) -> Result<()> {
        let (first, second) = (self.existing(one)?, self.existing(other)?);
        self.check_move(first, other)?;
        self.check_move(second, one)?;
        // It has no name for a moment.
        self.retain(first)?;
        self.set_entry(time, one, Some(second))?;
        self.set_entry(time, other, Some(first))?;
        self.release(first, 1);
        Ok(())
    }

    fn check_empty(&self, number: Number) -> Result<()> {
        match self.node(number)?.directory() {
            Ok(directory) if !directory.entries.is_empty() => Err(Errno::NOTEMPTY),
            _ => Ok(()),
        }
    }

    /// A directory cannot go beneath itself.
    fn check_move(&self, number: Number, to: &Place) -> Result<()> {
        let Ok(directory) = self.node(number)?.directory() else { return Ok(()) };
        let mut above = to.directory;
        while above != ROOT && above != directory.parent {
            if above == number {
                return Err(Errno::INVAL);
            }
            above = self.node(above)?.directory()?.parent;
        }
        Ok(())
    }

    /// Makes a name lead to another node or to none, and keeps every count true.
    fn set_entry(&mut self, time: Time, place: &Place, new: Option<Number>) -> Result<()> {
        let old = self.find(place)?;
        let (mut gained, mut lost) = (0, 0);
        if let Some(new) = new {
            let node = self.node_mut(new)?;
            (node.names, node.awaits_name, node.changed) = (node.names + 1, false, time);
            if let Body::Directory(directory) = &mut node.body {
                (directory.parent, gained) = (place.directory, 1);
            }
            self.metadata += NAME_COST;
        }
        if let Some(old) = old {
            let node = self.node_mut(old)?;
            (node.names, node.changed) = (node.names - 1, time);
            lost = node.is_directory().into();
            self.metadata -= NAME_COST;
            self.collect(old);
        }
        let parent = self.node_mut(place.directory)?;
        parent.touch(time);
        if let Body::Directory(directory) = &mut parent.body {
            directory.subdirectories = directory.subdirectories + gained - lost;
            match new {
                Some(new) => directory.entries.insert(&place.name, new),
                None => directory.entries.remove(&place.name),
            };
        }
        Ok(())
    }

    fn insert(&mut self, number: Number, node: Node) {
        let (metadata, pages) = footprint(&node);
        (self.metadata, self.pages) = (self.metadata + metadata, self.pages + pages);
        self.nodes.insert(number, node);
    }

    /// Frees a node if nothing leads to it.
    fn collect(&mut self, number: Number) {
        if self.node(number).is_ok_and(|node| !node.is_journalled() && node.references == 0)
            && let Some(node) = self.nodes.remove(&number)
        {
            let (metadata, pages) = footprint(&node);
            (self.metadata, self.pages) = (self.metadata - metadata, self.pages - pages);
        }
    }
}

/// A node's cost without its pages, and their number.
fn footprint(node: &Node) -> (u64, u64) {
    match &node.body {
        Body::File(contents) => (NODE_COST, contents.page_count()),
        Body::Symlink(target) => (NODE_COST + target.len() as u64, 0),
        _ => (NODE_COST, 0),
    }
}

fn span(start: u64, end: u64) -> Result<Range<u64>> {
    match end {
        _ if end > i64::MAX as u64 => Err(Errno::FBIG),
        _ if end < start => Err(Errno::INVAL),
        _ => Ok(start..end),
    }
}
