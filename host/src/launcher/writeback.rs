//! Speeds up large writes: the disk writes the first pieces while the rest is still being copied,
//! and the page cache does not keep them.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::num::NonZero;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use rustix::fs::{Advice, fadvise};

/// Pieces end at multiples of this, so that none changes a page that is on its way to the disk.
const PIECE: u64 = 256 << 10;

/// Starts writing each piece to the disk at once. The caller must still sync. The sync then has
/// less to wait for, and reports any failure.
pub fn write_all_at(file: &File, mut bytes: &[u8], mut offset: u64) -> io::Result<()> {
    while bytes.len() as u64 > PIECE {
        let length = PIECE - offset % PIECE;
        let (piece, rest) = bytes.split_at(length as usize);
        file.write_all_at(piece, offset)?;
        let (file, start) = (file.as_raw_fd(), offset as i64);
        // SAFETY: the call uses no memory of this process.
        unsafe { libc::sync_file_range(file, start, length as i64, libc::SYNC_FILE_RANGE_WRITE) };
        (bytes, offset) = (rest, offset + length);
    }
    file.write_all_at(bytes, offset)
}

/// Drops a range that has been synced from the page cache. A journal is read only at the next boot,
/// and the next write is faster if it can reuse pages that were used a moment ago.
pub fn release(file: &File, offset: u64, length: u64) {
    if length > PIECE {
        let _ = fadvise(file, offset, NonZero::new(length), Advice::DontNeed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_lands_in_its_place() {
        let piece = PIECE as usize;
        for (offset, length) in [(0, piece), (0, piece + 1), (512, 4 * piece), (piece - 1, 600_000)]
        {
            let bytes: Vec<_> = (0..length).map(|index| (index % 251) as u8).collect();
            let file = tempfile::NamedTempFile::new().unwrap();
            write_all_at(file.as_file(), &bytes, offset as u64).unwrap();
            assert!(std::fs::read(file.path()).unwrap() == [vec![0; offset], bytes].concat());
        }
    }
}
