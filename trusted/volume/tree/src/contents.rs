//! The bytes of a file, in pages. A hole takes no memory, and a clone shares its pages.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, LazyLock};

pub const PAGE: u64 = 4096;

type Page = [u8; PAGE as usize];

/// Stands for each page that is reserved and not yet written.
static ZEROS: LazyLock<Arc<Page>> = LazyLock::new(|| Arc::new([0; _]));

/// Offsets are at most `i64::MAX`. All bytes past the length are zero.
#[derive(Clone, Default, PartialEq)]
pub struct Contents {
    length: u64,
    pages: BTreeMap<u64, Arc<Page>>,
}

impl Contents {
    pub fn length(&self) -> u64 {
        self.length
    }

    pub fn page_count(&self) -> u64 {
        self.pages.len() as u64
    }

    /// How many pages it would take to fill the holes in this range.
    pub fn pages_missing(&self, range: Range<u64>) -> u64 {
        let pages = pages_of(range);
        pages.end - pages.start - self.pages.range(pages).count() as u64
    }

    /// The pieces of this range, as far as the file goes.
    pub fn read(&self, range: Range<u64>) -> impl Iterator<Item = &[u8]> {
        pieces(range.start..range.end.min(self.length))
            .map(|(index, within)| &self.pages.get(&index).unwrap_or(&ZEROS)[within])
    }

    /// The first offset from this one on that is not in a hole.
    pub fn next_data(&self, offset: u64) -> Option<u64> {
        let (index, _) = self.pages.range(offset / PAGE..).next()?;
        Some(offset.max(index * PAGE)).filter(|found| *found < self.length)
    }

    /// The first offset from this one on that is in a hole, or else the end.
    pub fn next_hole(&self, offset: u64) -> Option<u64> {
        let first = offset / PAGE;
        let run = self.pages.range(first..).zip(first..).take_while(|((at, _), next)| *at == next);
        let hole = (first + run.count() as u64) * PAGE;
        (offset < self.length).then(|| hole.clamp(offset, self.length))
    }

    /// Each page's offset and bytes, in order. A page of zeros has `None`.
    pub(crate) fn pages(&self) -> impl Iterator<Item = (u64, Option<&[u8]>)> {
        self.pages.iter().map(|(index, page)| {
            let used = self.length.saturating_sub(index * PAGE).min(PAGE) as usize;
            (index * PAGE, (**page != **ZEROS).then(|| &page[..used]))
        })
    }

    pub(crate) fn write(&mut self, offset: u64, mut bytes: &[u8]) {
        let end = offset + bytes.len() as u64;
        for (index, within) in pieces(offset..end) {
            let piece;
            (piece, bytes) = bytes.split_at(within.len());
            let page = self.pages.entry(index).or_insert_with(|| Arc::new([0; _]));
            Arc::make_mut(page)[within].copy_from_slice(piece);
            self.length = self.length.max(end);
        }
    }

    pub(crate) fn resize(&mut self, length: u64) {
        if length <= self.length {
            self.pages.split_off(&length.div_ceil(PAGE));
            self.clear(length..length.next_multiple_of(PAGE));
        }
        self.length = length;
    }

    pub(crate) fn allocate(&mut self, range: Range<u64>) {
        for index in pages_of(range) {
            self.pages.entry(index).or_insert_with(|| ZEROS.clone());
        }
    }

    pub(crate) fn punch(&mut self, range: Range<u64>) {
        let start = range.start.next_multiple_of(PAGE).min(range.end);
        let end = (range.end - range.end % PAGE).max(start);
        self.clear(range.start..start);
        self.clear(end..range.end);
        while let Some((&index, _)) = self.pages.range(pages_of(start..end)).next() {
            self.pages.remove(&index);
        }
    }

    fn clear(&mut self, range: Range<u64>) {
        for (index, within) in pieces(range) {
            if let Some(page) = self.pages.get_mut(&index) {
                Arc::make_mut(page)[within].fill(0);
            }
        }
    }
}

fn pages_of(range: Range<u64>) -> Range<u64> {
    if range.is_empty() { 0..0 } else { range.start / PAGE..range.end.div_ceil(PAGE) }
}

/// Each page that the range touches, and the part of it that is in the range.
fn pieces(range: Range<u64>) -> impl Iterator<Item = (u64, Range<usize>)> {
    pages_of(range.clone()).map(move |index| {
        let within = |offset: u64| offset.saturating_sub(index * PAGE).min(PAGE) as usize;
        (index, within(range.start)..within(range.end))
    })
}
