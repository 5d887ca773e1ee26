//! The table of a state disk, which says where each file lies.
//!
//! The disk begins with two slots, each of which holds the whole table. They are written one after
//! the other, so a crash leaves one whole, and damage to one loses nothing. The checksum only finds
//! accidents: the host can write any table, and the core authenticates all that it reads.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use donjon_protocol::crypto::{Digest, Nonce};
use donjon_protocol::encoding::{DecodeError, Stored};
use minicbor::{Decode, Encode};
use rustix::io::Errno;

use crate::failure::{Because, BootFailure, DAMAGED_DISK, FAILED_DISK, NEWER_DISK};

/// Files are made of chunks of this size, which follow the slots.
pub const CHUNK: u64 = 256 << 10;
const SLOT: u64 = 8 << 20;
pub const FIRST_CHUNK: u64 = 2 * SLOT;
const MARK: &[u8; 12] = b"donjon state";
/// The mark, the table's length and its checksum.
const HEADER: usize = MARK.len() + 4 + 32;

#[derive(Default, Encode, Decode)]
pub struct DiskTable {
    #[n(0)]
    pub files: BTreeMap<String, DiskFile>,
    /// The restore that the files come from.
    #[n(1)]
    pub restored: Option<Nonce>,
}

impl Stored for DiskTable {
    const FORMAT: &'static str = "state disk";
}

#[derive(Clone, Default, Encode, Decode)]
pub struct DiskFile {
    #[n(0)]
    pub length: u64,
    /// The numbers of its chunks, in order.
    #[n(1)]
    pub extents: Vec<Range<u32>>,
}

impl DiskFile {
    pub fn chunks(&self) -> impl Iterator<Item = u32> {
        self.extents.iter().cloned().flatten()
    }

    pub fn chunk_count(&self) -> u64 {
        self.extents.iter().map(|it| it.len() as u64).sum()
    }

    /// Where a part of the file lies on the disk, as offsets and lengths.
    pub fn pieces(&self, part: Range<u64>) -> impl Iterator<Item = (u64, usize)> {
        let mut end = 0;
        self.extents.iter().filter_map(move |extent| {
            let start = end;
            end += extent.len() as u64 * CHUNK;
            let (from, to) = (part.start.max(start), part.end.min(end));
            let place = FIRST_CHUNK + u64::from(extent.start) * CHUNK;
            (from < to).then(|| (place + from - start, (to - from) as usize))
        })
    }
}

#[derive(PartialEq)]
pub enum DiskContents {
    State,
    Blank,
    Unreadable,
    Other,
}

impl DiskContents {
    pub fn of(device: &File) -> Self {
        // Partition tables and file systems all leave something in the first megabyte.
        let starts = [(0, 1 << 20), (SLOT, HEADER)].map(|(offset, length)| {
            let mut bytes = vec![0; length];
            device.read_exact_at(&mut bytes, offset).map(|()| bytes)
        });
        match starts {
            slots if slots.iter().flatten().any(|it| it.starts_with(MARK)) => Self::State,
            [Ok(first), Ok(second)] if first.iter().chain(&second).all(|it| *it == 0) => {
                Self::Blank
            }
            [Err(error), _] | [_, Err(error)] if error.raw_os_error().is_some() => Self::Unreadable,
            _ => Self::Other,
        }
    }
}

impl DiskTable {
    /// The first slot is written first, so it is the newer one whenever it is whole.
    pub fn read(device: &File) -> Result<Self, BootFailure> {
        let first = read_slot(device, 0).unwrap_or(None);
        let whole = first.map_or_else(|| read_slot(device, SLOT), |it| Ok(Some(it)));
        let stored = whole.because(FAILED_DISK)?.ok_or(DAMAGED_DISK)?;
        Self::from_stored(&stored).map_err(|error| match error {
            DecodeError::Newer { .. } => NEWER_DISK.into(),
            _ => DAMAGED_DISK.into(),
        })
    }

    pub fn write(&self, device: &File) -> io::Result<()> {
        let stored = self.to_stored();
        let length = (stored.len() as u32).to_le_bytes();
        let slot = [MARK, &length[..], &Digest::of(&stored).0, &stored].concat();
        if slot.len() as u64 > SLOT {
            return Err(Errno::NOSPC.into());
        }
        [0, SLOT].into_iter().try_for_each(|offset| {
            device.write_all_at(&slot, offset)?;
            device.sync_data()
        })
    }
}

/// `None` if the slot is not whole.
fn read_slot(device: &File, offset: u64) -> io::Result<Option<Vec<u8>>> {
    let mut header = [0; HEADER];
    device.read_exact_at(&mut header, offset)?;
    let fields = header.strip_prefix(MARK).and_then(<[u8]>::split_first_chunk);
    let Some((length, checksum)) = fields else { return Ok(None) };
    let mut stored = vec![0; (u32::from_le_bytes(*length) as usize).min(SLOT as usize - HEADER)];
    device.read_exact_at(&mut stored, offset + HEADER as u64)?;
    Ok(Some(stored).filter(|it| Digest::of(it).0 == checksum))
}
