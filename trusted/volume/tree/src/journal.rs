//! The records of the journal: a checkpoint, and then the edits of one commit each.
//!
//! A record may point only to bytes that are safe in their segment's file, or that it or an earlier
//! record carries. So a small commit is one write, and the store's care for torn records covers all.

use std::collections::BTreeSet;
use std::ops::Range;

use donjon_protocol::crypto::{Nonce, Secret};
use donjon_protocol::encoding::{Bytes, decode, encode};
use donjon_protocol::fault::Fault;
use minicbor::bytes::ByteSlice;
use minicbor::{Decode, Encode};

use crate::cipher::Cipher;
use crate::key::PREFIX;
use crate::node::MAX_FIELD;
use crate::segments::{Dead, Lane, Pointer, Segment};
use crate::tree::Totals;
use crate::{Result, Tree, malformed, unusable};

/// The most bytes of segments that one record carries, and that all of them do.
const MAX_CARRIED: u64 = 128 << 10;
const MAX_UNFLUSHED: u64 = 3 << 19;

#[derive(Encode, Decode)]
struct Record {
    /// Only in a journal's first record.
    #[n(0)]
    checkpoint: Option<Checkpoint>,
    /// In a checkpoint all of them, and else those that have grown or been flushed.
    #[n(1)]
    segments: Vec<Summary>,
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
struct Summary {
    #[n(0)]
    number: u32,
    #[n(1)]
    id: Nonce,
    #[n(2)]
    key: Secret,
    #[n(3)]
    lane: Lane,
    #[n(4)]
    size: u32,
    /// Counts only in a checkpoint.
    #[n(5)]
    live: u32,
    /// Its last bytes. All before them are in its file, unless they follow on from an earlier tail.
    #[n(6)]
    tail: Bytes,
    #[n(7)]
    epoch: Nonce,
}

impl Summary {
    fn new(number: u32, segment: &Segment, tail: &[u8]) -> Self {
        let Segment { cipher, lane, size, live, .. } = segment;
        let (id, key, tail) = (cipher.id, cipher.key.clone(), tail.to_vec().into());
        Self {
            number,
            id,
            key,
            lane: *lane,
            size: *size as u32,
            live: *live as u32,
            tail,
            epoch: cipher.epoch,
        }
    }
}

/// What makes all changes so far durable: first the flushes, and then the record. Changes may go on
/// meanwhile, but no other commit. One that fails is dropped, and the next one covers it.
#[derive(Default)]
pub struct Commit {
    pub flushes: Vec<Flush>,
    /// There is none if nothing has changed.
    pub record: Option<Vec<u8>>,
    edits: usize,
    sizes: Vec<(u32, u64)>,
    dead: Vec<u32>,
}

/// Bytes of a segment that must be safe in its file.
pub struct Flush {
    segment: u32,
    pub file: String,
    pub has_file: bool,
    pub range: Range<u64>,
}

impl Tree {
    /// For a new tree. `files` are those of the host's that are named like segments; it takes its
    /// own out of them.
    pub fn replay(
        &mut self,
        records: impl Iterator<Item = std::result::Result<Vec<u8>, Fault>>,
        files: &mut BTreeSet<String>,
    ) -> Result<()> {
        for (index, record) in records.enumerate() {
            let record: Record = decode(&record?).map_err(|_| malformed("record"))?;
            if index > 0 && record.checkpoint.is_some() {
                return Err(malformed("record"));
            }
            for summary in record.segments {
                self.replay_segment(summary, record.checkpoint.is_some())?;
            }
            if let Some(Checkpoint { root, totals }) = record.checkpoint {
                self.totals = totals;
                if let Some(root) = root {
                    let root = Pointer::parse(&root).ok_or_else(|| malformed("pointer"))?;
                    self.index.load_root(root)?;
                }
            }
            self.replay_edits(&record.edits)?;
        }
        for number in self.close_dead(&[Lane::Blocks]) {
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

    fn replay_segment(&mut self, summary: Summary, is_checkpoint: bool) -> Result<()> {
        let Summary { number, id, key, lane, size, live, tail, epoch } = summary;
        let (segments, size) = (self.segments_mut(), u64::from(size));
        segments.next_number = segments.next_number.max(number.saturating_add(1));
        let new = || Segment::new(Cipher::new(id, key, epoch), lane);
        let segment = segments.table.entry(number).or_insert_with(new);
        let start = size.checked_sub(tail.len() as u64).filter(|start| *start >= segment.size);
        let start =
            start.filter(|_| segment.cipher.id == id).ok_or_else(|| malformed("segment"))?;
        let unflushed = &mut segments.unflushed[segment.lane as usize];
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
        let dead = self.close_dead(&[Lane::Blocks]);
        let mut commit = Commit { edits: self.edits.len(), dead, ..Commit::default() };
        let is_behind = |it: &Segment| it.journalled < it.size || !it.tail.is_empty();
        let behind = self.segments().table.iter();
        let behind =
            Vec::from_iter(behind.filter(|(_, it)| it.lane == Lane::Blocks && is_behind(it)));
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
            segments.push(Summary::new(*number, segment, tail));
            commit.add(*number, segment, flushes);
        }
        if !segments.is_empty() || !self.edits.is_empty() {
            let edits = self.edits.clone().into();
            commit.record = Some(encode(&Record { checkpoint: None, segments, edits }));
        }
        commit
    }

    /// A record that changes nothing.
    pub fn empty_record() -> Vec<u8> {
        encode(&Record { checkpoint: None, segments: Vec::new(), edits: Vec::new().into() })
    }

    /// The record is to take the place of the whole journal.
    pub fn checkpoint(&mut self) -> Commit {
        let root = self.index.store().map(|root| root.to_bytes().to_vec().into());
        let dead = self.close_dead(&[Lane::Blocks, Lane::Nodes]);
        let mut commit = Commit { edits: self.edits.len(), dead, ..Commit::default() };
        let mut segments = Vec::new();
        for (number, segment) in self.segments().table.iter().filter(|(_, it)| it.live > 0) {
            segments.push(Summary::new(*number, segment, &[]));
            commit.add(*number, segment, true);
        }
        let checkpoint = Some(Checkpoint { root, totals: self.totals });
        commit.record = Some(encode(&Record { checkpoint, segments, edits: Vec::new().into() }));
        commit
    }

    /// Nothing will point into these again.
    fn close_dead(&mut self, lanes: &[Lane]) -> Vec<u32> {
        let segments = self.segments_mut();
        let dead = segments.table.iter().filter(|(_, it)| it.live == 0 && lanes.contains(&it.lane));
        let dead = Vec::from_iter(dead.map(|(number, _)| *number));
        dead.iter().for_each(|number| segments.close(*number));
        dead
    }

    /// A part of the flush's range. Its file is taken to exist from now on.
    pub fn bytes_to_flush(&mut self, flush: &Flush, range: Range<u64>) -> &[u8] {
        let segment = self.segments_mut().table.get_mut(&flush.segment).expect("it is not dead");
        segment.has_file = true;
        let start = (range.start - segment.flushed()) as usize;
        &segment.tail[start..][..(range.end - range.start) as usize]
    }

    pub fn confirm_flush(&mut self, flush: &Flush) {
        self.segments_mut().note_flushed(flush.segment, flush.range.end);
    }

    /// The commit is durable. Gives the files that can go.
    pub fn confirm(&mut self, commit: &Commit) -> Vec<Dead> {
        self.edits.drain(..commit.edits);
        let segments = self.segments_mut();
        for (number, size) in &commit.sizes {
            segments.table.entry(*number).and_modify(|it| it.journalled = *size);
        }
        self.remove_dead(commit)
    }

    /// Apart from [`Tree::confirm`], it is only for a tree that has no journal yet.
    pub fn remove_dead(&mut self, commit: &Commit) -> Vec<Dead> {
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
        // A record counts whole or not at all, so what is dead by its end is never read.
        if flushes && segment.live > 0 && !segment.tail.is_empty() {
            let (file, range) = (segment.cipher.file.clone(), segment.flushed()..segment.size);
            self.flushes.push(Flush { segment: number, file, has_file: segment.has_file, range });
        }
    }
}
