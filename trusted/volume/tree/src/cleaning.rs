//! Empties a segment, a piece at a time, by appending what is live in it to another.

use std::ops::Range;

use crate::cipher::{OVERHEAD, Owner};
use crate::key::{Key, Part};
use crate::segments::{Lane, Pointer, Span};
use crate::tree::STEP;
use crate::{Result, Tree, View};

/// How much of a segment is read at once.
pub const CLEANING_STEP: u64 = 256 << 10;

#[derive(Clone, Copy)]
pub struct Candidate {
    pub number: u32,
    pub lane: Lane,
    pub size: u64,
    pub live: u64,
    /// The part of it that is not on the disk yet.
    pub unflushed: u64,
    /// It is still being appended to.
    pub is_head: bool,
}

/// Whole objects from the start of a span, with their bodies still encrypted.
pub struct Objects {
    span: Span,
    bytes: Vec<u8>,
    found: Vec<(Owner, Range<usize>)>,
}

impl Span {
    pub fn objects(mut self) -> Result<Objects> {
        let (bytes, mut found, mut start) = (self.fetch()?, Vec::new(), 0);
        while found.len() < STEP / 2
            && let Some((owner, size)) =
                self.cipher.open_label(self.offset + start as u64, &bytes[start..])
            && start + size <= bytes.len()
        {
            found.push((owner, start..start + size));
            start += size;
        }
        match found.is_empty() {
            true => Err(self.cipher.damaged(self.offset)),
            false => Ok(Objects { span: self, bytes, found }),
        }
    }
}

impl Tree {
    pub fn candidates(&self) -> impl Iterator<Item = Candidate> {
        let segments = self.segments().table.iter().filter(|(_, it)| !it.is_stuck);
        segments.map(|(number, it)| Candidate {
            number: *number,
            lane: it.lane,
            size: it.size,
            live: it.live,
            unflushed: it.tail.len() as u64,
            is_head: self.segments().is_head(*number),
        })
    }

    /// The next piece to clean, unless the segment is empty.
    pub fn span_to_clean(&mut self, number: u32, offset: u64) -> Result<Option<Span>> {
        self.segments_mut().close(number);
        match self.segments().table.get(&number).filter(|it| it.live > 0) {
            None => Ok(None),
            Some(segment) if offset >= segment.size => Err(segment.cipher.damaged(0)),
            Some(segment) => {
                let end = segment.size.min(offset + CLEANING_STEP);
                self.segments().span(number, offset..end).map(Some)
            }
        }
    }

    /// It is no candidate again in this boot. It still goes once nothing points into it.
    pub fn give_up_cleaning(&mut self, number: u32) {
        self.segments_mut().table.entry(number).and_modify(|it| it.is_stuck = true);
    }

    /// Gives the offset at which to go on.
    pub fn relocate(&mut self, objects: Objects) -> Result<u64> {
        let Objects { span, mut bytes, found } = objects;
        let views = Vec::from_iter(self.snapshots.iter().map(|it| it.view()).chain([View::LIVE]));
        let mut end = span.offset;
        for (owner, range) in found {
            let offset = span.offset + range.start as u64;
            end = offset + range.len() as u64;
            let (place, length) = ((span.segment, offset as u32), range.len() - OVERHEAD);
            if owner.0 == 0 {
                // This only tells where to look. What is kept is read through its pointer.
                let body = span.cipher.open_body(offset, &mut bytes[range]);
                self.index.relocate(body.ok_or_else(|| span.cipher.damaged(offset))?, place)?;
                continue;
            }
            let live = Key::numbered(owner.0, Part::Block, owner.1);
            for key in views.iter().rev().map(|view| Key::moved(&live, *view)) {
                let pointer = self.index.get(&key)?.and_then(Pointer::parse);
                let is_here = |it: &Pointer| {
                    (it.segment, it.offset) == place && usize::from(it.length) == length
                };
                let Some(old) = pointer.filter(is_here) else { continue };
                let body = span.open(&mut bytes, &old)?;
                let new = self.segments_mut().append(Lane::Blocks, owner, body, old.hash);
                self.transact(|tree| tree.put(key, Some(&new.to_bytes())))?;
                break;
            }
        }
        Ok(end)
    }
}
