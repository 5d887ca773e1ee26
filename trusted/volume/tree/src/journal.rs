//! The records of the journal: a checkpoint, and then the edits of one commit each.
//!
//! A record may point only to bytes that are durable in their segment's file, or that it or an
//! earlier record carries. So a small commit is one write, and the store's handling of torn records
//! protects all of it.

use std::collections::BTreeSet;
use std::ops::Range;

use donjon_protocol::crypto::{Nonce, Secret};
use donjon_protocol::encoding::{Bytes, decode, encode};
use donjon_protocol::fault::Fault;
use minicbor::bytes::ByteSlice;
use minicbor::{Decode, Encode};

use crate::cipher::SegmentCipher;
use crate::key::PREFIX;
use crate::node::MAX_FIELD;
use crate::segments::{DeadSegment, ObjectPointer, Segment, SegmentKind};
use crate::tree::Totals;
use crate::{Result, SealedTree, malformed, unusable};

/// The most segment bytes that one record may carry, and that all records together may.
const MAX_CARRIED: u64 = 128 << 10;
const MAX_UNFLUSHED: u64 = 3 << 19;

#[derive(Encode, Decode)]
struct CommitRecord {
    /// Only in a journal's first record.
    #[n(0)]
    checkpoint: Option<Checkpoint>,
    /// A checkpoint lists all segments. Another record lists those that have grown or been flushed.
    #[n(1)]
    segments: Vec<SegmentSummary>,
    #[n(2)]
    edits: Bytes,
}

#[derive(Encode, Decode)]
struct Checkpoint {
    #[n(0)]
    root: Option<Bytes>,
    #[n(1)]
    totals: Totals,
}

#[derive(Encode, Decode)]
struct SegmentSummary {
    #[n(0)]
    number: u32,
    #[n(1)]
    id: Nonce,
    #[n(2)]
    key: Secret,
    #[n(3)]
    kind: SegmentKind,
    #[n(4)]
    size: u32,
    /// Counts only in a checkpoint.
    #[n(5)]
    live: u32,
    /// The segment's last bytes. The bytes before them are in its file, unless this tail continues
    /// that of an earlier record.
    #[n(6)]
    tail: Bytes,
    #[n(7)]
    epoch: Nonce,
}

impl SegmentSummary {
    fn new(number: u32, segment: &Segment, tail: &[u8]) -> Self {
        let Segment { cipher, kind, size, live, .. } = segment;
        let (id, key, tail) = (cipher.id, cipher.key.clone(), tail.to_vec().into());
        Self {
            number,
            id,
            key,
            kind: *kind,
            size: *size as u32,
            live: *live as u32,
            tail,
            epoch: cipher.epoch,
        }
    }
}

/// The writes that make all changes so far durable: first the flushes, and then the record. The
/// tree may change meanwhile, but no other commit may start. A commit that fails is dropped, and
/// the next one covers its changes.
#[derive(Default)]
pub struct Commit {
    pub flushes: Vec<Flush>,
    /// There is none if nothing has changed.
    pub record: Option<Vec<u8>>,
    edits: usize,
    sizes: Vec<(u32, u64)>,
    dead: Vec<u32>,
}

/// Bytes of a segment that must be made durable in its file.
pub struct Flush {
    segment: u32,
    pub file: String,
    pub has_file: bool,
    pub range: Range<u64>,
}

impl SealedTree {
    /// Replays a journal into a new tree. `files` are the host's files that are named like
    /// segments; the tree's own are taken out of the set.
    pub fn replay(
        &mut self,
        records: impl Iterator<Item = std::result::Result<Vec<u8>, Fault>>,
        files: &mut BTreeSet<String>,
    ) -> Result<()> {
        for (index, record) in records.enumerate() {
            let record: CommitRecord = decode(&record?).map_err(|_| malformed("record"))?;
            if index > 0 && record.checkpoint.is_some() {
                return Err(malformed("record"));
            }
            for summary in record.segments {
                self.replay_segment(summary, record.checkpoint.is_some())?;
            }
            if let Some(Checkpoint { root, totals }) = record.checkpoint {
                self.totals = totals;
                if let Some(root) = root {
                    let root = ObjectPointer::parse(&root).ok_or_else(|| malformed("pointer"))?;
                    self.index.load_root(root)?;
                }
            }
            self.replay_edits(&record.edits)?;
        }
        for number in self.close_dead(&[SegmentKind::Blocks]) {
            self.segments_mut().remove(number);
        }
        for segment in self.segments_mut().table.values_mut() {
            segment.has_file = files.remove(&segment.cipher.file);
            if !segment.has_file && segment.flushed() > 0 {
                return Err(unusable(&segment.cipher.file, "is missing"));
            }
        }
        self.load_snapshots()?;
        self.load_orphans()
    }

    fn replay_segment(&mut self, summary: SegmentSummary, is_checkpoint: bool) -> Result<()> {
        let SegmentSummary { number, id, key, kind, size, live, tail, epoch } = summary;
        let (segments, size) = (self.segments_mut(), u64::from(size));
        segments.next_number = segments.next_number.max(number.saturating_add(1));
        let new = || Segment::new(SegmentCipher::new(id, key, epoch), kind);
        let segment = segments.table.entry(number).or_insert_with(new);
        let start = size.checked_sub(tail.len() as u64).filter(|start| *start >= segment.size);
        let start =
            start.filter(|_| segment.cipher.id == id).ok_or_else(|| malformed("segment"))?;
        let unflushed = &mut segments.unflushed[segment.kind as usize];
        if tail.is_empty() || start > segment.size {
            *unflushed -= std::mem::take(&mut segment.tail).len() as u64;
        }
        *unflushed += tail.len() as u64;
        segment.tail.extend_from_slice(&tail);
        segments.size += size - segment.size;
        (segment.size, segment.journalled) = (size, size);
        if is_checkpoint {
            segment.live += u64::from(live);
            segments.live += u64::from(live);
        }
        Ok(())
    }

    fn replay_edits(&mut self, edits: &[u8]) -> Result<()> {
        let mut decoder = minicbor::Decoder::new(edits);
        while decoder.position() < edits.len() {
            let edit = decoder.decode::<(&ByteSlice, Option<&ByteSlice>)>().ok().filter(|edit| {
                (PREFIX..=PREFIX + crate::MAX_NAME).contains(&edit.0.len())
                    && edit.1.is_none_or(|value| value.len() <= MAX_FIELD)
            });
            let (key, value) = edit.ok_or_else(|| malformed("edit"))?;
            self.apply(key, value.map(|it| &it[..]))?;
        }
        Ok(())
    }

    /// The record is to be appended to the journal. It carries the new blocks if they are few,
    /// unless `must_flush`.
    pub fn commit(&mut self, must_flush: bool) -> Commit {
        let dead = self.close_dead(&[SegmentKind::Blocks]);
        let mut commit = Commit { edits: self.edits.len(), dead, ..Commit::default() };
        let is_behind = |it: &Segment| it.journalled < it.size || !it.tail.is_empty();
        let behind = self.segments().table.iter();
        let behind = Vec::from_iter(
            behind.filter(|(_, it)| it.kind == SegmentKind::Blocks && is_behind(it)),
        );
        let new_size = |it: &Segment| (it.size - it.journalled).min(it.tail.len() as u64);
        let live = || behind.iter().map(|(_, it)| *it).filter(|it| it.live > 0);
        let flushes = must_flush
            || live().map(new_size).sum::<u64>() > MAX_CARRIED
            || live().map(|it| it.tail.len() as u64).sum::<u64>() > MAX_UNFLUSHED;

        let mut segments = Vec::new();
        for (number, segment) in
            behind.into_iter().filter(|it| flushes || it.1.journalled < it.1.size)
        {
            let carried = if flushes || segment.live == 0 { 0 } else { new_size(segment) as usize };
            let tail = &segment.tail[segment.tail.len() - carried..];
            segments.push(SegmentSummary::new(*number, segment, tail));
            commit.add(*number, segment, flushes);
        }
        if !segments.is_empty() || !self.edits.is_empty() {
            let edits = self.edits.clone().into();
            commit.record = Some(encode(&CommitRecord { checkpoint: None, segments, edits }));
        }
        commit
    }

    /// A record that changes nothing.
    pub fn empty_record() -> Vec<u8> {
        encode(&CommitRecord { checkpoint: None, segments: Vec::new(), edits: Vec::new().into() })
    }

    /// The record is to take the place of the whole journal.
    pub fn checkpoint(&mut self) -> Commit {
        let root = self.index.store().map(|root| root.to_bytes().to_vec().into());
        let dead = self.close_dead(&[SegmentKind::Blocks, SegmentKind::Nodes]);
        let mut commit = Commit { edits: self.edits.len(), dead, ..Commit::default() };
        let mut segments = Vec::new();
        for (number, segment) in self.segments().table.iter().filter(|(_, it)| it.live > 0) {
            segments.push(SegmentSummary::new(*number, segment, &[]));
            commit.add(*number, segment, true);
        }
        let checkpoint = Some(Checkpoint { root, totals: self.totals });
        commit.record =
            Some(encode(&CommitRecord { checkpoint, segments, edits: Vec::new().into() }));
        commit
    }

    /// Closes and returns the segments with nothing live, so that nothing will point into them
    /// again.
    fn close_dead(&mut self, kinds: &[SegmentKind]) -> Vec<u32> {
        let segments = self.segments_mut();
        let dead = segments.table.iter().filter(|(_, it)| it.live == 0 && kinds.contains(&it.kind));
        let dead = Vec::from_iter(dead.map(|(number, _)| *number));
        dead.iter().for_each(|number| segments.close(*number));
        dead
    }

    /// The bytes of a part of the flush's range. The segment's file is taken to exist from here on.
    pub fn bytes_to_flush(&mut self, flush: &Flush, range: Range<u64>) -> &[u8] {
        let segment = self.segments_mut().table.get_mut(&flush.segment).expect("it is not dead");
        segment.has_file = true;
        let start = (range.start - segment.flushed()) as usize;
        &segment.tail[start..][..(range.end - range.start) as usize]
    }

    pub fn confirm_flush(&mut self, flush: &Flush) {
        self.segments_mut().note_flushed(flush.segment, flush.range.end);
    }

    /// Notes that the commit is durable. Returns the files that can be removed.
    pub fn confirm(&mut self, commit: &Commit) -> Vec<DeadSegment> {
        self.edits.drain(..commit.edits);
        let segments = self.segments_mut();
        for (number, size) in &commit.sizes {
            segments.table.entry(*number).and_modify(|it| it.journalled = *size);
        }
        self.remove_dead(commit)
    }

    /// Outside [`SealedTree::confirm`], call this only on a tree that has no journal yet.
    pub fn remove_dead(&mut self, commit: &Commit) -> Vec<DeadSegment> {
        commit.dead.iter().flat_map(|number| self.segments_mut().remove(*number)).collect()
    }

    /// For a tree whose next commit is a checkpoint in any case.
    pub fn forget_edits(&mut self) {
        self.edits.clear();
    }
}

impl Commit {
    fn add(&mut self, number: u32, segment: &Segment, flushes: bool) {
        self.sizes.push((number, segment.size));
        // A record is applied whole or not at all, so a segment that is dead by its end is never
        // read.
        if flushes && segment.live > 0 && !segment.tail.is_empty() {
            let (file, range) = (segment.cipher.file.clone(), segment.flushed()..segment.size);
            self.flushes.push(Flush { segment: number, file, has_file: segment.has_file, range });
        }
    }
}
