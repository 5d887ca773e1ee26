//! Snapshots. When a key first changes after the newest snapshot, its old value moves into that
//! snapshot.
//!
//! So a key's value in a snapshot is looked up in that snapshot, then in each later one, and last
//! in the live tree. Taking a snapshot writes one key, and each block still has just one pointer to
//! it.

use std::ops::Range;

use donjon_protocol::crypto::Digest;
use donjon_protocol::encoding::{decode, encode};
use minicbor::{Decode, Encode};
use rustix::io::Errno;

use crate::cipher::BlockId;
use crate::index::ScanVisitor;
use crate::key::{self, IndexKey, KeyKind};
use crate::segments::{ObjectPointer, SegmentKind};
use crate::tree::STEP;
use crate::{BLOCK, InodeNumber, Result, SealedTree, Time, malformed};

pub const MAX_SNAPSHOTS: usize = 64;
pub const REVERT_STEP: u64 = 256 << 10;
/// What a snapshot holds for a key that did not exist.
const ABSENT: &[u8] = &[];

/// The tree as it is, or as it was at the snapshot with this id.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct View(pub u32);

impl View {
    pub const LIVE: Self = Self(0);
}

#[derive(Clone, Copy, Debug, PartialEq, Encode, Decode)]
pub struct Snapshot {
    #[n(0)]
    pub id: u32,
    #[n(1)]
    pub taken: Time,
    #[n(2)]
    state: SnapshotState,
}

#[derive(Clone, Copy, Debug, PartialEq, Encode, Decode)]
#[cbor(index_only)]
enum SnapshotState {
    #[n(0)]
    Kept,
    /// Its values are being handed to the snapshot before it, or freed.
    #[n(1)]
    Dropped,
    /// Its values are being moved into the live tree, once all later snapshots have gone.
    #[n(2)]
    Restoring,
    /// Its values are being copied into the live tree, so that the later snapshots can stay.
    #[n(3)]
    Reverting,
}

/// A name or an inode that has changed without the kernel's knowledge, so its cached copy must go.
#[derive(PartialEq)]
pub enum Stale {
    Name(InodeNumber, Vec<u8>),
    Inode(InodeNumber),
}

impl Stale {
    fn of(key: &IndexKey) -> Self {
        match key::is_of(key, KeyKind::Name) {
            true => Self::Name(key::number_of(key), key::rest_of(key).to_vec()),
            false => Self::Inode(key::number_of(key)),
        }
    }
}

/// The key at which a revert goes on.
#[derive(Default)]
pub struct RevertProgress(Option<IndexKey>);

impl Snapshot {
    pub fn view(&self) -> View {
        View(self.id)
    }

    fn key(&self) -> IndexKey {
        IndexKey::numbered(0, KeyKind::Snapshot, self.id.into())
    }
}

/// Reads and writes that take the snapshots into account.
impl SealedTree {
    /// Returns the key's old value. Call it within a transaction.
    pub(crate) fn set(&mut self, key: IndexKey, value: Option<&[u8]>) -> Result<Option<Vec<u8>>> {
        match self.is_rolling_back() {
            true => Err(Errno::BUSY.into()),
            false => self.set_in_any_state(key, value),
        }
    }

    fn set_in_any_state(&mut self, key: IndexKey, value: Option<&[u8]>) -> Result<Option<Vec<u8>>> {
        let Some(newest) = self.snapshots.last() else { return self.put(key, value) };
        let kept = IndexKey::moved(&key, newest.view());
        let old = self.put(key, value)?;
        match (self.index.get(&kept)?, value) {
            (None, _) if old.as_deref() != value => {
                self.put(kept, Some(old.as_deref().unwrap_or(ABSENT)))?;
            }
            (Some(ABSENT), None) => _ = self.put(kept, None)?,
            _ => {}
        }
        Ok(old)
    }

    /// The views in which a key of this view is looked up, in order.
    fn layers(&self, view: View) -> Result<Vec<View>> {
        let later = self.snapshots[self.position(view.0)?..].iter().map(Snapshot::view);
        Ok(later.chain([View::LIVE]).collect())
    }

    pub(crate) fn get(&mut self, view: View, key: &IndexKey) -> Result<Option<Vec<u8>>> {
        if view == View::LIVE {
            return Ok(self.index.get(key)?.map(<[u8]>::to_vec));
        }
        for layer in self.layers(view)? {
            if let Some(value) = self.index.get(&IndexKey::moved(key, layer))? {
                return Ok((value != ABSENT).then(|| value.to_vec()));
            }
        }
        Ok(None)
    }

    pub(crate) fn scan(
        &mut self,
        view: View,
        range: Range<IndexKey>,
        visit: ScanVisitor,
    ) -> Result<()> {
        if view == View::LIVE {
            return self.index.scan(&range.start..&range.end, visit);
        }
        let (layers, mut start) = (self.layers(view)?, range.start);
        loop {
            let mut first: Option<(IndexKey, Vec<u8>)> = None;
            for layer in &layers {
                let end = first.as_ref().map_or(&range.end, |(key, _)| key);
                let [start, end] = [&start, end].map(|it| IndexKey::moved(it, *layer));
                self.index.scan(&start..&end, &mut |key, value| {
                    first = Some((IndexKey::moved(key, View::LIVE), value.to_vec()));
                    false
                })?;
            }
            match first {
                Some((key, value)) if value == ABSENT || visit(&key, &value) => {
                    start = key.successor()
                }
                _ => return Ok(()),
            }
        }
    }
}

impl SealedTree {
    pub(crate) fn load_snapshots(&mut self) -> Result<()> {
        let mut found = Vec::new();
        self.scan(
            View::LIVE,
            IndexKey::range(0, KeyKind::Snapshot, 0..u64::MAX),
            &mut |_, value| {
                found.push(decode(value).ok().filter(|it: &Snapshot| it.id != 0));
                true
            },
        )?;
        self.snapshots =
            found.into_iter().collect::<Option<_>>().ok_or_else(|| malformed("snapshot"))?;
        Ok(())
    }

    /// Oldest first.
    pub fn snapshots(&self) -> impl Iterator<Item = Snapshot> {
        self.snapshots.iter().copied().filter(|it| it.state != SnapshotState::Dropped)
    }

    fn position(&self, id: u32) -> Result<usize> {
        let is_it = |it: &Snapshot| it.id == id && it.state != SnapshotState::Dropped;
        Ok(self.snapshots.iter().position(is_it).ok_or(Errno::NOENT)?)
    }

    pub fn is_rolling_back(&self) -> bool {
        self.snapshots
            .iter()
            .any(|it| matches!(it.state, SnapshotState::Restoring | SnapshotState::Reverting))
    }

    /// Call it within a transaction.
    fn save_snapshots(&mut self, snapshots: &[Snapshot]) -> Result<()> {
        if self.is_rolling_back() {
            return Err(Errno::BUSY.into());
        }
        snapshots.iter().try_for_each(|it| self.put(it.key(), Some(&encode(it))).map(drop))
    }

    pub fn take_snapshot(&mut self) -> Result<Snapshot> {
        if self.snapshots().count() >= MAX_SNAPSHOTS {
            return Err(Errno::MLINK.into());
        }
        let snapshot = self.transact(|tree| {
            let id = tree.count(KeyKind::Snapshot)?.try_into().map_err(|_| Errno::OVERFLOW)?;
            let snapshot = Snapshot { id, taken: Time::now(), state: SnapshotState::Kept };
            tree.save_snapshots(&[snapshot]).map(|()| snapshot)
        })?;
        self.snapshots.push(snapshot);
        Ok(snapshot)
    }

    /// [`SealedTree::drain_snapshot`] frees what it held.
    pub fn drop_snapshot(&mut self, id: u32) -> Result<()> {
        let mut snapshots = self.snapshots.clone();
        snapshots[self.position(id)?].state = SnapshotState::Dropped;
        self.transact(|tree| tree.save_snapshots(&snapshots)).map(|()| self.snapshots = snapshots)
    }

    /// Drops all later snapshots. No file can be changed until [`SealedTree::restore`] has
    /// finished.
    pub fn begin_rollback(&mut self, id: u32) -> Result<()> {
        let (mut snapshots, position) = (self.snapshots.clone(), self.position(id)?);
        snapshots[position..].iter_mut().for_each(|it| it.state = SnapshotState::Dropped);
        snapshots[position].state = SnapshotState::Restoring;
        self.transact(|tree| tree.save_snapshots(&snapshots)).map(|()| self.snapshots = snapshots)
    }

    /// Keeps all later snapshots. No file can be changed until [`SealedTree::revert`] has finished.
    pub fn begin_revert(&mut self, id: u32) -> Result<()> {
        let (mut snapshots, position) = (self.snapshots.clone(), self.position(id)?);
        snapshots[position].state = SnapshotState::Reverting;
        self.transact(|tree| tree.save_snapshots(&snapshots)).map(|()| self.snapshots = snapshots)
    }

    /// The snapshot that is being reverted to.
    pub fn reverting(&self) -> Option<u32> {
        self.snapshots.iter().find(|it| it.state == SnapshotState::Reverting).map(|it| it.id)
    }

    /// Continues a revert as a rollback, which takes no space but drops the later snapshots.
    pub fn turn_revert_into_rollback(&mut self) -> Result<()> {
        let Some(id) = self.reverting() else { return Ok(()) };
        let position = self.position(id)?;
        self.snapshots[position].state = SnapshotState::Kept;
        self.begin_rollback(id)
            .inspect_err(|_| self.snapshots[position].state = SnapshotState::Reverting)
    }

    /// One step of a revert, of at most [`REVERT_STEP`] bytes, from where `progress` says that the
    /// last step ended. Starting over does no harm. Returns `None` if no revert is under way.
    pub fn revert(&mut self, progress: &mut RevertProgress) -> Result<Option<Vec<Stale>>> {
        let Some(id) = self.reverting() else { return Ok(None) };
        let (position, layers) = (self.position(id)?, self.layers(View(id))?);
        let mut snapshot = self.snapshots[position];
        let mut start = progress.0.clone().unwrap_or(IndexKey::all_in(View::LIVE).start);
        let mut stale = self.transact(|tree| {
            let mut stale = Vec::new();
            for _ in 0..REVERT_STEP / BLOCK {
                let Some(key) = tree.first_changed(&layers, &start)? else {
                    snapshot.state = SnapshotState::Kept;
                    tree.put(snapshot.key(), Some(&encode(&snapshot)))?;
                    tree.load_orphans()?;
                    break;
                };
                let old = tree.get(snapshot.view(), &key)?;
                if old.as_deref() != tree.index.get(&key)? {
                    let old = old.map(|value| tree.duplicate(&key, value)).transpose()?;
                    tree.set_in_any_state(key.clone(), old.as_deref())?;
                    stale.push(Stale::of(&key));
                }
                start = key.successor();
            }
            Ok(stale)
        })?;
        (self.snapshots[position], progress.0) = (snapshot, Some(start));
        stale.dedup();
        Ok(Some(stale))
    }

    /// The first key from `start` on for which one of these snapshots holds an old value.
    fn first_changed(&mut self, layers: &[View], start: &IndexKey) -> Result<Option<IndexKey>> {
        let mut firsts = Vec::new();
        for layer in layers.iter().filter(|it| **it != View::LIVE) {
            let (start, end) = (IndexKey::moved(start, *layer), IndexKey::all_in(*layer).end);
            self.index.scan(&start..&end, &mut |key, _| {
                firsts.push(IndexKey::moved(key, View::LIVE));
                false
            })?;
        }
        Ok(firsts.into_iter().min())
    }

    /// Copies a value. A block is stored again, since each block may have just one pointer to it.
    fn duplicate(&mut self, key: &IndexKey, value: Vec<u8>) -> Result<Vec<u8>> {
        let pointer = ObjectPointer::parse(&value).filter(|_| key::is_of(key, KeyKind::Block));
        let Some(pointer) = pointer else { return Ok(value) };
        let (block, block_id) =
            (self.segments().read(&pointer)?, BlockId(key::number_of(key), key::index_of(key)));
        Ok(self
            .segments_mut()
            .append(SegmentKind::Blocks, block_id, &block, Digest::of(&block))
            .to_bytes()
            .into())
    }

    /// Takes some values out of a snapshot, and returns them under their live keys. Call it within
    /// a transaction.
    fn take_values(&mut self, view: View) -> Result<Vec<(IndexKey, Vec<u8>)>> {
        let (Range { start, end }, mut values, mut size) = (IndexKey::all_in(view), Vec::new(), 0);
        self.index.scan(&start..&end, &mut |key, value| {
            values.push((IndexKey::moved(key, View::LIVE), value.to_vec()));
            size += key.len() + value.len();
            size < STEP * 64
        })?;
        for (key, _) in &values {
            self.put(IndexKey::moved(key, view), None)?;
        }
        Ok(values)
    }

    /// One step of emptying a dropped snapshot. Returns whether there was one.
    pub fn drain_snapshot(&mut self) -> Result<bool> {
        let Some(position) =
            self.snapshots.iter().position(|it| it.state == SnapshotState::Dropped)
        else {
            return Ok(false);
        };
        let (dropped, previous) =
            (self.snapshots[position], self.snapshots[..position].last().copied());
        let is_empty = self.transact(|tree| {
            let values = tree.take_values(dropped.view())?;
            for (key, value) in &values {
                if let Some(key) = previous.map(|previous| IndexKey::moved(key, previous.view()))
                    && tree.index.get(&key)?.is_none()
                {
                    tree.put(key, Some(value))?;
                }
            }
            // Checked in the same step, since a writer could put a few new values here between any
            // two steps.
            let Range { start, end } = IndexKey::all_in(dropped.view());
            let mut is_empty = true;
            tree.index.scan(&start..&end, &mut |_, _| {
                is_empty = false;
                false
            })?;
            if is_empty {
                tree.put(dropped.key(), None)?;
            }
            Ok(is_empty)
        })?;
        if is_empty {
            self.snapshots.remove(position);
        }
        Ok(true)
    }

    /// One step of a rollback. Returns `None` if none is under way.
    pub fn restore(&mut self) -> Result<Option<Vec<Stale>>> {
        let is_restoring = self.snapshots.iter().any(|it| it.state == SnapshotState::Restoring);
        let Some(mut snapshot) = self.snapshots.last().copied().filter(|_| is_restoring) else {
            return Ok(None);
        };
        if snapshot.state != SnapshotState::Restoring {
            return self.drain_snapshot().map(|_| Some(Vec::new()));
        }
        let mut restored = Vec::new();
        self.transact(|tree| {
            for (key, value) in tree.take_values(snapshot.view())? {
                restored.push(Stale::of(&key));
                tree.put(key, Some(&value[..]).filter(|it| *it != ABSENT))?;
            }
            if restored.is_empty() {
                snapshot.state = SnapshotState::Kept;
                tree.put(snapshot.key(), Some(&encode(&snapshot)))?;
                tree.load_orphans()?;
            }
            Ok(())
        })?;
        self.snapshots.pop();
        self.snapshots.push(snapshot);
        restored.dedup();
        Ok(Some(restored))
    }
}
