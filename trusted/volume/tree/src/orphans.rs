//! Frees, a step at a time, the files that have lost their names and the blocks past the end of
//! truncated files.
//!
//! Both are listed in the tree, so the next boot goes on where this one ends.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use rustix::io::Errno;

use crate::key::{self, IndexKey, KeyKind};
use crate::tree::STEP;
use crate::{BLOCK, Error, InodeNumber, Result, SealedTree, View};

#[derive(Default)]
pub struct Orphans {
    /// The references that keep an inode alive without a name. Each inode that the kernel caches
    /// has an entry.
    references: BTreeMap<InodeNumber, u64>,
    /// The orphans that may need work.
    waiting: BTreeSet<InodeNumber>,
    /// The orphans that will need work once they are released.
    held: BTreeSet<InodeNumber>,
}

impl Orphans {
    pub fn note(&mut self, number: InodeNumber) {
        self.waiting.insert(number);
    }
}

impl SealedTree {
    pub(crate) fn load_orphans(&mut self) -> Result<()> {
        let mut found = Vec::new();
        self.scan(View::LIVE, IndexKey::range(0, KeyKind::Orphan, 0..u64::MAX), &mut |key, _| {
            found.push(key::index_of(key));
            true
        })?;
        self.orphans.waiting.extend(found);
        Ok(())
    }

    /// Keeps an inode, even if it loses its names, until [`SealedTree::release`].
    pub fn retain(&mut self, number: InodeNumber) {
        *self.orphans.references.entry(number).or_default() += 1;
    }

    pub fn release(&mut self, number: InodeNumber, references: u64) {
        let orphans = &mut self.orphans;
        let Entry::Occupied(mut entry) = orphans.references.entry(number) else { return };
        *entry.get_mut() = entry.get().saturating_sub(references);
        if *entry.get() == 0 {
            entry.remove();
            orphans.waiting.extend(orphans.held.take(&number));
        }
    }

    /// Whether [`SealedTree::sweep`] has work.
    pub fn has_orphans(&self) -> bool {
        !self.orphans.waiting.is_empty() && !self.is_rolling_back()
    }

    /// Whether a release could give [`SealedTree::sweep`] work.
    pub fn holds_orphans(&self) -> bool {
        !self.orphans.held.is_empty()
    }

    /// Takes one step, and returns whether there was work. A damaged file is given up until the
    /// next boot.
    pub fn sweep(&mut self) -> Result<bool> {
        let (had_work, start) = (self.has_orphans(), self.edits.len());
        for _ in 0..STEP {
            let Some(&number) = self.orphans.waiting.first() else { break };
            if !had_work || self.edits.len() - start > STEP * 16 {
                break;
            }
            let result = self.sweep_one(number);
            if result.as_ref().map_or_else(Error::is_damage, |has_more| !has_more) {
                self.orphans.waiting.remove(&number);
            }
            result?;
        }
        Ok(had_work)
    }

    /// Returns whether more is left to free.
    fn sweep_one(&mut self, number: InodeNumber) -> Result<bool> {
        let mut inode = match self.inode(View::LIVE, number) {
            Err(Error::Refused(Errno::NOENT)) => return Ok(false),
            found => found?,
        };
        if inode.names > 0 {
            return self.trim(number);
        } else if self.orphans.references.contains_key(&number) {
            self.orphans.held.insert(number);
            return self.trim(number);
        }
        self.transact(|tree| {
            if tree.free_blocks(number, &mut inode, 0..u64::MAX)?.is_some() {
                return Ok(true);
            }
            tree.set(IndexKey::new(number, KeyKind::Target, &[]), None)?;
            tree.set(IndexKey::new(number, KeyKind::Inode, &[]), None)?;
            tree.set(IndexKey::numbered(0, KeyKind::Orphan, number), None).map(|_| false)
        })
    }

    /// Frees some of the blocks past the end of a truncated file. Returns whether more are left.
    pub fn trim(&mut self, number: InodeNumber) -> Result<bool> {
        let mut inode = self.inode(View::LIVE, number)?;
        if !inode.is_trimming {
            return Ok(false);
        }
        self.transact(|tree| {
            let beyond = inode.length.div_ceil(BLOCK)..u64::MAX;
            let has_more = tree.free_blocks(number, &mut inode, beyond)?.is_some();
            inode.is_trimming = has_more;
            tree.save(number, inode).map(|()| has_more)
        })
    }
}
