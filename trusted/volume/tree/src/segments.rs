//! The append-only files that hold nodes and blocks, and how much of each is still pointed to.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use donjon_protocol::crypto::{Digest, Nonce, Secret};
use minicbor::{Decode, Encode};

use crate::cipher::{BlockId, OVERHEAD, SegmentCipher};
use crate::{Disk, Result, malformed};

/// Where an object is, and what it must hold.
#[derive(Clone, Copy, PartialEq)]
pub struct ObjectPointer {
    pub segment: u32,
    pub offset: u32,
    pub length: u16,
    /// The hash of the plain body. An enclave from before an upgrade knows the segment's key, and
    /// the hash keeps it from forging the object. GCM is enough against everybody else, since no
    /// offset is written twice.
    pub hash: Digest,
}

impl ObjectPointer {
    pub const SIZE: usize = 4 + 4 + 2 + 32;

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (segment, rest) = bytes.split_first_chunk()?;
        let (offset, rest) = rest.split_first_chunk()?;
        let (length, hash) = rest.split_first_chunk()?;
        Some(Self {
            segment: u32::from_le_bytes(*segment),
            offset: u32::from_le_bytes(*offset),
            length: u16::from_le_bytes(*length),
            hash: Digest(hash.try_into().ok()?),
        })
    }

    pub fn to_bytes(self) -> [u8; Self::SIZE] {
        let mut bytes = [0; Self::SIZE];
        bytes[..4].copy_from_slice(&self.segment.to_le_bytes());
        bytes[4..8].copy_from_slice(&self.offset.to_le_bytes());
        bytes[8..10].copy_from_slice(&self.length.to_le_bytes());
        bytes[10..].copy_from_slice(&self.hash.0);
        bytes
    }

    pub fn size(&self) -> u64 {
        u64::from(self.length) + OVERHEAD as u64
    }

    pub fn range(&self) -> Range<u64> {
        self.offset.into()..u64::from(self.offset) + self.size()
    }
}

/// What a segment holds. Nodes become garbage sooner than blocks, and a replay needs those of the
/// last checkpoint, so the two are kept in separate segments.
#[derive(Clone, Copy, Debug, PartialEq, Encode, Decode)]
#[cbor(index_only)]
pub enum SegmentKind {
    #[n(0)]
    Blocks,
    #[n(1)]
    Nodes,
}

pub struct Segment {
    pub cipher: Arc<SegmentCipher>,
    pub kind: SegmentKind,
    pub size: u64,
    pub live: u64,
    /// The size that the journal knows of.
    pub journalled: u64,
    /// The segment's last bytes, which are not yet durable in its file.
    pub tail: Vec<u8>,
    pub has_file: bool,
    /// Cleaning cannot empty a damaged segment.
    pub is_damaged: bool,
}

impl Segment {
    pub fn new(cipher: SegmentCipher, kind: SegmentKind) -> Self {
        let (cipher, tail) = (Arc::new(cipher), Vec::new());
        Self {
            cipher,
            kind,
            size: 0,
            live: 0,
            journalled: 0,
            tail,
            has_file: false,
            is_damaged: false,
        }
    }

    pub fn flushed(&self) -> u64 {
        self.size - self.tail.len() as u64
    }
}

pub struct Segments {
    pub disk: Arc<dyn Disk>,
    pub table: BTreeMap<u32, Segment>,
    /// The segment of each kind that is being appended to. It is never one of an earlier boot.
    heads: [Option<u32>; 2],
    /// An emptied tail, kept for the next head. Getting fresh memory costs as much as encrypting
    /// into it.
    spare_tail: Vec<u8>,
    pub next_number: u32,
    /// The size at which a new head is begun.
    pub size_limit: u64,
    /// The sums over the table.
    pub size: u64,
    pub live: u64,
    pub unflushed: [u64; 2],
}

impl Segments {
    pub fn new(disk: Arc<dyn Disk>) -> Self {
        let (table, heads, spare_tail, unflushed) = Default::default();
        Self {
            disk,
            table,
            heads,
            spare_tail,
            next_number: 0,
            size_limit: 4 << 20,
            size: 0,
            live: 0,
            unflushed,
        }
    }

    /// The object counts as live once it is [claimed](Self::claim).
    pub fn append(
        &mut self,
        kind: SegmentKind,
        block_id: BlockId,
        body: &[u8],
        hash: Digest,
    ) -> ObjectPointer {
        let head = self.heads[kind as usize].filter(|it| self.table[it].size < self.size_limit);
        let number = head.unwrap_or_else(|| self.begin(kind));
        let segment = self.table.get_mut(&number).expect("a head is in the table");
        let offset = u32::try_from(segment.size).expect("the limit is far below 4G");
        segment.cipher.seal(segment.size, block_id, body, &mut segment.tail);
        let pointer = ObjectPointer { segment: number, offset, length: body.len() as u16, hash };
        segment.size += pointer.size();
        self.size += pointer.size();
        self.unflushed[kind as usize] += pointer.size();
        pointer
    }

    fn begin(&mut self, kind: SegmentKind) -> u32 {
        while self.table.contains_key(&self.next_number) {
            self.next_number = self.next_number.wrapping_add(1);
        }
        let number = self.next_number;
        self.next_number = number.wrapping_add(1);
        let cipher = SegmentCipher::new(Nonce::random(), Secret::random(), self.disk.epoch());
        let tail = if kind == SegmentKind::Blocks {
            std::mem::take(&mut self.spare_tail)
        } else {
            Vec::new()
        };
        self.table.insert(number, Segment { tail, ..Segment::new(cipher, kind) });
        self.heads[kind as usize] = Some(number);
        number
    }

    pub fn is_head(&self, number: u32) -> bool {
        self.heads.contains(&Some(number))
    }

    /// Nothing more is appended to this segment.
    pub fn close(&mut self, number: u32) {
        self.heads.iter_mut().for_each(|head| _ = head.take_if(|it| *it == number));
    }

    pub fn claim(&mut self, pointer: &ObjectPointer) {
        if let Some(segment) = self.table.get_mut(&pointer.segment) {
            segment.live += pointer.size();
            self.live += pointer.size();
        }
    }

    pub fn release(&mut self, pointer: &ObjectPointer) {
        if let Some(segment) = self.table.get_mut(&pointer.segment) {
            let size = pointer.size().min(segment.live);
            segment.live -= size;
            self.live -= size;
        }
    }

    /// The file holds the segment up to `end`.
    pub fn note_flushed(&mut self, number: u32, end: u64) {
        let is_head = self.is_head(number);
        let Some(segment) = self.table.get_mut(&number) else { return };
        let count = end.saturating_sub(segment.flushed());
        segment.tail.drain(..count as usize);
        segment.has_file = true;
        match segment.kind {
            SegmentKind::Nodes => segment.tail.shrink_to_fit(),
            _ if is_head || !segment.tail.is_empty() => {}
            SegmentKind::Blocks => self.spare_tail = std::mem::take(&mut segment.tail),
        }
        self.unflushed[segment.kind as usize] -= count;
    }

    pub fn free_buffers(&mut self) {
        self.spare_tail = Vec::new();
        self.table.values_mut().for_each(|it| it.tail.shrink_to_fit());
    }

    pub fn remove(&mut self, number: u32) -> Option<DeadSegment> {
        let segment = self.table.remove(&number)?;
        self.size -= segment.size;
        self.unflushed[segment.kind as usize] -= segment.tail.len() as u64;
        let (file, size) = (segment.cipher.file.clone(), segment.flushed());
        segment.has_file.then_some(DeadSegment { file, size, readers: Some(segment.cipher) })
    }

    pub fn slice(&self, number: u32, range: Range<u64>) -> Result<SegmentSlice> {
        let segment = self.table.get(&number).filter(|it| range.end <= it.size);
        let segment = segment.ok_or_else(|| malformed("pointer"))?;
        let in_tail = |offset: u64| offset.saturating_sub(segment.flushed()) as usize;
        let tail = segment.tail[in_tail(range.start)..in_tail(range.end)].to_vec();
        let in_file = (range.end - range.start) as usize - tail.len();
        let (disk, cipher) = (self.disk.clone(), segment.cipher.clone());
        Ok(SegmentSlice { disk, cipher, segment: number, offset: range.start, in_file, tail })
    }

    pub fn read(&self, pointer: &ObjectPointer) -> Result<Vec<u8>> {
        let mut slice = self.slice(pointer.segment, pointer.range())?;
        let mut bytes = slice.fetch()?;
        slice.open(&mut bytes, pointer).map(<[u8]>::to_vec)
    }
}

/// A part of a segment, which can be read without the tree. The segment's file is not removed while
/// this exists.
pub struct SegmentSlice {
    disk: Arc<dyn Disk>,
    pub(crate) cipher: Arc<SegmentCipher>,
    pub(crate) segment: u32,
    pub(crate) offset: u64,
    in_file: usize,
    tail: Vec<u8>,
}

impl SegmentSlice {
    /// Reads the encrypted bytes. Call it only once.
    pub(crate) fn fetch(&mut self) -> Result<Vec<u8>> {
        if self.in_file == 0 {
            return Ok(std::mem::take(&mut self.tail));
        }
        let mut bytes = self.disk.read(&self.cipher.file, self.offset, self.in_file)?;
        if bytes.len() != self.in_file {
            return Err(crate::unusable(&self.cipher.file, "is cut short"));
        }
        bytes.append(&mut self.tail);
        Ok(bytes)
    }

    /// Decrypts and verifies one of the objects that were fetched.
    pub(crate) fn open<'a>(
        &self,
        fetched: &'a mut [u8],
        pointer: &ObjectPointer,
    ) -> Result<&'a [u8]> {
        let Range { start, end } = pointer.range();
        let object = &mut fetched[(start - self.offset) as usize..(end - self.offset) as usize];
        let has_label = self.cipher.open_label(start, object).is_some();
        let body = self.cipher.open_body(start, object);
        let is_current = self.cipher.epoch == self.disk.epoch();
        let body = body.filter(|it| has_label && (is_current || Digest::of(it) == pointer.hash));
        body.ok_or_else(|| self.cipher.damaged(start))
    }
}

/// A file that nothing on the host's disk points into any more.
pub struct DeadSegment {
    pub file: String,
    pub size: u64,
    readers: Option<Arc<SegmentCipher>>,
}

impl DeadSegment {
    /// A file that an earlier boot has left behind. Its size is not known.
    pub fn stray(file: String) -> Self {
        Self { file, size: 0, readers: None }
    }

    pub fn is_being_read(&self) -> bool {
        self.readers.as_ref().is_some_and(|it| Arc::strong_count(it) > 1)
    }
}
