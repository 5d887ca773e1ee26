//! Empties a segment, a piece at a time, by appending what is live in it to another.

use std::ops::Range;

use crate::cipher::{BlockId, OVERHEAD};
use crate::key::{IndexKey, KeyKind};
use crate::segments::{ObjectPointer, SegmentKind, SegmentSlice};
use crate::tree::STEP;
use crate::{Result, SealedTree, View};

/// How much of a segment is read at once.
pub const CLEANING_STEP: u64 = 256 << 10;

#[derive(Clone, Copy)]
pub struct CleaningCandidate {
    pub number: u32,
    pub kind: SegmentKind,
    pub size: u64,
    pub live: u64,
    /// The part of it that is not on the disk yet.
    pub unflushed: u64,
    /// It is still being appended to.
    pub is_head: bool,
}

/// Whole objects from the start of a slice, with their bodies still encrypted.
pub struct EncryptedObjects {
    slice: SegmentSlice,
    bytes: Vec<u8>,
    found: Vec<(BlockId, Range<usize>)>,
}

impl SegmentSlice {
    pub fn objects(mut self) -> Result<EncryptedObjects> {
        let (bytes, mut found, mut start) = (self.fetch()?, Vec::new(), 0);
        while found.len() < STEP / 2
            && let Some((block_id, size)) =
                self.cipher.open_label(self.offset + start as u64, &bytes[start..])
            && start + size <= bytes.len()
        {
            found.push((block_id, start..start + size));
            start += size;
        }
        match found.is_empty() {
            true => Err(self.cipher.damaged(self.offset)),
            false => Ok(EncryptedObjects { slice: self, bytes, found }),
        }
    }
}

impl SealedTree {
    pub fn candidates(&self) -> impl Iterator<Item = CleaningCandidate> {
        let segments = self.segments().table.iter().filter(|(_, it)| !it.is_damaged);
        segments.map(|(number, it)| CleaningCandidate {
            number: *number,
            kind: it.kind,
            size: it.size,
            live: it.live,
            unflushed: it.tail.len() as u64,
            is_head: self.segments().is_head(*number),
        })
    }

    /// The next piece to clean, unless the segment is empty.
    pub fn slice_to_clean(&mut self, number: u32, offset: u64) -> Result<Option<SegmentSlice>> {
        self.segments_mut().close(number);
        match self.segments().table.get(&number).filter(|it| it.live > 0) {
            None => Ok(None),
            Some(segment) if offset >= segment.size => Err(segment.cipher.damaged(0)),
            Some(segment) => {
                let end = segment.size.min(offset + CLEANING_STEP);
                self.segments().slice(number, offset..end).map(Some)
            }
        }
    }

    /// The segment is not cleaned again in this boot. It is still removed once nothing points into
    /// it.
    pub fn give_up_cleaning(&mut self, number: u32) {
        self.segments_mut().table.entry(number).and_modify(|it| it.is_damaged = true);
    }

    /// Appends the live objects to another segment. Returns the offset at which cleaning goes on.
    pub fn relocate(&mut self, objects: EncryptedObjects) -> Result<u64> {
        let EncryptedObjects { slice, mut bytes, found } = objects;
        let views = Vec::from_iter(self.snapshots.iter().map(|it| it.view()).chain([View::LIVE]));
        let mut end = slice.offset;
        for (block_id, range) in found {
            let offset = slice.offset + range.start as u64;
            end = offset + range.len() as u64;
            let (place, length) = ((slice.segment, offset as u32), range.len() - OVERHEAD);
            if block_id.0 == 0 {
                // This body only tells which node to look for. The node that is kept is read
                // through its pointer.
                let body = slice.cipher.open_body(offset, &mut bytes[range]);
                self.index.relocate(body.ok_or_else(|| slice.cipher.damaged(offset))?, place)?;
                continue;
            }
            let live = IndexKey::numbered(block_id.0, KeyKind::Block, block_id.1);
            for key in views.iter().rev().map(|view| IndexKey::moved(&live, *view)) {
                let pointer = self.index.get(&key)?.and_then(ObjectPointer::parse);
                let is_here = |it: &ObjectPointer| {
                    (it.segment, it.offset) == place && usize::from(it.length) == length
                };
                let Some(old) = pointer.filter(is_here) else { continue };
                let body = slice.open(&mut bytes, &old)?;
                let new = self.segments_mut().append(SegmentKind::Blocks, block_id, body, old.hash);
                self.transact(|tree| tree.put(key, Some(&new.to_bytes())))?;
                break;
            }
        }
        Ok(end)
    }
}
