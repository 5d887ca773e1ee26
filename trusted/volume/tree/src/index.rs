//! A copy-on-write B-tree, of which only the nodes that were used lately are in memory.
//!
//! A stored node is its height in one byte, and its [`Entries`]. A branch has an entry for each
//! child: a key that is no greater than any in the child, and a [`ObjectPointer`].
//!
//! A changed node is dirty, and stays in memory with its ancestors until the next checkpoint. So
//! restoring a key's old value reads nothing and cannot fail. Nodes are never merged, since a small
//! one takes little space; empty ones are removed at a checkpoint.

use std::ops::Range;

use donjon_protocol::crypto::Digest;

use crate::cipher::BlockId;
use crate::node::Entries;
use crate::segments::{ObjectPointer, SegmentKind, Segments};
use crate::{Result, malformed};

/// A larger node is split.
pub const NODE_SIZE: usize = 4096;

#[derive(Default)]
struct IndexNode {
    height: u8,
    entries: Entries,
    /// One slot for each entry of a branch, filled while the child is in memory. The entry's
    /// pointer is stale while the child is dirty.
    children: Vec<Option<Box<IndexNode>>>,
    /// `None` if it is dirty.
    stored: Option<ObjectPointer>,
    last_used: u64,
}

/// What the nodes share.
pub struct NodePool {
    pub segments: Segments,
    clock: u64,
    clean: usize,
    pub dirty: usize,
    pub dirty_bytes: u64,
}

pub struct BTree {
    root: IndexNode,
    pub pool: NodePool,
    /// How many clean nodes are kept.
    cache: usize,
}

/// Sees a key and its value, and says whether to go on.
pub type ScanVisitor<'a> = &'a mut dyn FnMut(&[u8], &[u8]) -> bool;

impl BTree {
    pub fn new(segments: Segments, cache: usize) -> Self {
        let pool = NodePool { segments, clock: 0, clean: 0, dirty: 1, dirty_bytes: 0 };
        Self { root: IndexNode::default(), pool, cache }
    }

    /// Only for an index that has just been made.
    pub fn load_root(&mut self, pointer: ObjectPointer) -> Result<()> {
        self.root = IndexNode::load(&mut self.pool, pointer)?;
        self.pool.dirty = 0;
        Ok(())
    }

    pub fn get(&mut self, key: &[u8]) -> Result<Option<&[u8]>> {
        self.tick();
        let mut node = &mut self.root;
        while node.height > 0 {
            node = node.child(&mut self.pool, node.route(key))?;
        }
        Ok(node.entries.find(key).ok().map(|index| node.entries.get(index).1))
    }

    /// Every node that the scan passes stays in memory until it returns, so `visit` must stop it
    /// soon.
    pub fn scan(&mut self, range: Range<&[u8]>, visit: ScanVisitor) -> Result<()> {
        self.tick();
        self.root.scan(&mut self.pool, &range, visit).map(drop)
    }

    /// Returns the key's old value. If this fails, nothing has changed.
    pub fn put(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<Option<Vec<u8>>> {
        self.tick();
        let old = self.root.put(&mut self.pool, key, value)?;
        if let Some(upper) = self.root.split(&mut self.pool) {
            let lower = std::mem::take(&mut self.root);
            self.root.height = lower.height + 1;
            self.pool.dirty += 1;
            self.root.adopt(0, Box::new(lower));
            self.root.adopt(1, upper);
            self.pool.dirty_bytes += self.root.entries.bytes().len() as u64;
        }
        Ok(old)
    }

    /// Makes the node that is stored at this place dirty, if it is still in the tree.
    pub fn relocate(&mut self, body: &[u8], place: (u32, u32)) -> Result<()> {
        self.tick();
        let (height, entries) = parse(body)?;
        self.root.relocate(&mut self.pool, height, entries.get(0).0, place).map(drop)
    }

    /// Appends all dirty nodes to a segment, and returns the root. An empty tree has none.
    pub fn store(&mut self) -> Option<ObjectPointer> {
        let root = self.root.store(&mut self.pool);
        if root.is_none() {
            self.root = IndexNode::default();
        }
        (self.pool.dirty, self.pool.dirty_bytes) = (root.is_none().into(), 0);
        root
    }

    /// Drops the clean nodes that have gone unused for longest, if there are too many.
    fn tick(&mut self) {
        self.pool.clock += 1;
        if self.pool.clean <= self.cache {
            return;
        }
        let mut times = Vec::with_capacity(self.pool.clean);
        self.root.each_clean(&mut |node| times.push(node.last_used));
        let excess = times.len().saturating_sub(self.cache * 3 / 4 + 1);
        let newest = *times.select_nth_unstable(excess).1;
        self.root.evict(newest);
        self.pool.clean = 0;
        self.root.each_clean(&mut |_| self.pool.clean += 1);
    }
}

fn parse(body: &[u8]) -> Result<(u8, Entries)> {
    let parsed = body.split_first().and_then(|(height, it)| Some((*height, Entries::parse(it)?)));
    parsed.filter(|(_, entries)| entries.count() > 0).ok_or_else(|| malformed("node"))
}

impl IndexNode {
    fn load(pool: &mut NodePool, pointer: ObjectPointer) -> Result<Self> {
        let (height, entries) = parse(&pool.segments.read(&pointer)?)?;
        let count = if height == 0 { 0 } else { entries.count() };
        let children = std::iter::repeat_with(|| None).take(count).collect();
        pool.clean += 1;
        Ok(Self { height, entries, children, stored: Some(pointer), last_used: pool.clock })
    }

    /// The child in which this key belongs.
    fn route(&self, key: &[u8]) -> usize {
        self.entries.find(key).unwrap_or_else(|next| next.saturating_sub(1))
    }

    fn child(&mut self, pool: &mut NodePool, index: usize) -> Result<&mut Self> {
        let slot = &mut self.children[index];
        let child = match slot.take() {
            Some(child) => child,
            None => {
                let pointer = ObjectPointer::parse(self.entries.get(index).1);
                let child = Self::load(pool, pointer.ok_or_else(|| malformed("pointer"))?)?;
                if child.height != self.height - 1 {
                    pool.clean -= 1;
                    return Err(malformed("node"));
                }
                Box::new(child)
            }
        };
        let child = slot.insert(child);
        child.last_used = pool.clock;
        Ok(child)
    }

    /// Returns whether to go on.
    fn scan(
        &mut self,
        pool: &mut NodePool,
        range: &Range<&[u8]>,
        visit: ScanVisitor,
    ) -> Result<bool> {
        let first = match self.height {
            0 => self.entries.find(range.start).unwrap_or_else(|next| next),
            _ => self.route(range.start),
        };
        for index in first..self.entries.count() {
            let (key, value) = self.entries.get(index);
            let goes_on = match self.height {
                _ if key >= range.end => false,
                0 => visit(key, value),
                _ => self.child(pool, index)?.scan(pool, range, visit)?,
            };
            if !goes_on {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn put(
        &mut self,
        pool: &mut NodePool,
        key: &[u8],
        new: Option<&[u8]>,
    ) -> Result<Option<Vec<u8>>> {
        if self.height == 0 {
            let found = self.entries.find(key);
            let old = found.ok().map(|index| self.entries.get(index).1.to_vec());
            match (found, new) {
                (Err(_), None) => {}
                (Err(index), Some(new)) => self.edit(pool, |it| it.entries.insert(index, key, new)),
                (Ok(index), Some(new)) => self.edit(pool, |it| it.entries.set_value(index, new)),
                (Ok(index), None) => self.edit(pool, |it| it.entries.remove(index)),
            }
            return Ok(old);
        }
        let index = self.route(key);
        let child = self.child(pool, index)?;
        let old = child.put(pool, key, new)?;
        if old.is_some() || new.is_some() {
            let upper = child.split(pool);
            self.edit(pool, |node| {
                if key < node.entries.get(0).0 {
                    node.entries.remove(0);
                    node.entries.insert(0, key, &[0; ObjectPointer::SIZE]);
                }
                upper.into_iter().for_each(|upper| node.adopt(index + 1, upper));
            });
        }
        Ok(old)
    }

    fn edit(&mut self, pool: &mut NodePool, edit: impl FnOnce(&mut Self)) {
        match self.stored.take() {
            Some(pointer) => {
                pool.segments.release(&pointer);
                (pool.clean, pool.dirty) = (pool.clean - 1, pool.dirty + 1);
            }
            None => pool.dirty_bytes -= self.entries.bytes().len() as u64,
        }
        edit(self);
        pool.dirty_bytes += self.entries.bytes().len() as u64;
    }

    fn adopt(&mut self, index: usize, child: Box<Self>) {
        self.entries.insert(index, child.entries.get(0).0, &[0; ObjectPointer::SIZE]);
        self.children.insert(index, Some(child));
    }

    /// Splits off the upper half of a node that is dirty and too large.
    fn split(&mut self, pool: &mut NodePool) -> Option<Box<Self>> {
        let is_large = self.entries.bytes().len() > NODE_SIZE && self.entries.count() > 1;
        if !is_large || self.stored.is_some() {
            return None;
        }
        let entries = self.entries.split_off_half();
        let children = self.children.split_off(self.entries.count().min(self.children.len()));
        pool.dirty += 1;
        Some(Box::new(Self { entries, children, stored: None, ..*self }))
    }

    /// Returns whether it found the node.
    fn relocate(
        &mut self,
        pool: &mut NodePool,
        height: u8,
        key: &[u8],
        at: (u32, u32),
    ) -> Result<bool> {
        let is_at = |pointer: Option<ObjectPointer>| {
            pointer.is_some_and(|it| (it.segment, it.offset) == at)
        };
        let is_found = match self.height > height {
            false => is_at(self.stored),
            true => {
                let index = self.route(key);
                // Most nodes are dead, and the parent's pointer shows that without a read.
                (self.height - 1 > height || is_at(ObjectPointer::parse(self.entries.get(index).1)))
                    && self.child(pool, index)?.relocate(pool, height, key, at)?
            }
        };
        if is_found {
            self.edit(pool, |_| ());
        }
        Ok(is_found)
    }

    /// Returns `None` if the node is empty.
    fn store(&mut self, pool: &mut NodePool) -> Option<ObjectPointer> {
        if self.stored.is_some() {
            return self.stored;
        }
        for index in (0..self.children.len()).rev() {
            match self.children[index].as_mut().map(|child| child.store(pool)) {
                Some(Some(pointer)) => self.entries.set_value(index, &pointer.to_bytes()),
                Some(None) => {
                    self.entries.remove(index);
                    self.children.remove(index);
                }
                None => {}
            }
        }
        if self.entries.count() > 0 {
            let body = [&[self.height], self.entries.bytes()].concat();
            let hash = Digest::of(&body);
            let pointer = pool.segments.append(SegmentKind::Nodes, BlockId::default(), &body, hash);
            pool.segments.claim(&pointer);
            pool.clean += 1;
            self.stored = Some(pointer);
        }
        self.stored
    }

    fn each_clean(&self, visit: &mut impl FnMut(&Self)) {
        if self.stored.is_some() {
            visit(self);
        }
        self.children.iter().flatten().for_each(|child| child.each_clean(visit));
    }

    fn evict(&mut self, newest: u64) {
        for slot in &mut self.children {
            slot.take_if(|child| child.stored.is_some() && child.last_used <= newest);
            slot.iter_mut().for_each(|child| child.evict(newest));
        }
    }
}
