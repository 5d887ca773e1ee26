//! Walks a `.tar.gz`, and unpacks no more of it than its entries declare.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::rc::Rc;

use donjon_local_files::At;
use donjon_protocol::text::{Escaped, Size};
use donjon_session::{Error, Result};
use flate2::read::MultiGzDecoder;

/// The most bytes between the contents of two files. It is limited because the crate `tar` keeps a
/// long name whole in memory.
const MAX_HEADER: u64 = 256 << 10;

pub type ArchiveEntry<'a> = tar::Entry<'a, LimitedReader>;

pub struct LimitedReader {
    source: MultiGzDecoder<File>,
    left: Rc<Cell<u64>>,
}

impl Read for LimitedReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.left.get() == 0 {
            let most = Size(MAX_HEADER);
            return Err(io::Error::other(format!("an entry's header is larger than {most}")));
        }
        let length = self.source.by_ref().take(self.left.get()).read(buffer)?;
        self.left.set(self.left.get() - length as u64);
        Ok(length)
    }
}

/// `visit` has to refuse a file that is too large.
pub fn each_entry(
    path: &Path,
    mut visit: impl FnMut(usize, &mut ArchiveEntry) -> Result<()>,
) -> Result<()> {
    let (damaged, left) = (|error| damaged(path, &error), Rc::new(Cell::new(MAX_HEADER)));
    let source = MultiGzDecoder::new(File::open(path).at("read", path)?);
    let mut archive = tar::Archive::new(LimitedReader { source, left: left.clone() });
    for (position, entry) in archive.entries().map_err(damaged)?.enumerate() {
        let mut entry = entry.map_err(damaged)?;
        let stored = match entry.header().entry_type() {
            kind if kind.is_file() => entry.size(),
            kind if kind.is_gnu_sparse() => entry.header().entry_size().map_err(damaged)?,
            _ => 0,
        };
        left.set(stored.saturating_add(MAX_HEADER));
        visit(position, &mut entry)?;
    }
    // The checksum comes last.
    let mut rest = archive.into_inner().source.take(1 << 20);
    io::copy(&mut rest, &mut io::sink()).map(drop).map_err(damaged)
}

pub fn damaged(path: &Path, cause: &io::Error) -> Error {
    let (path, cause) = (path.to_string_lossy(), cause.to_string());
    Error::Input(format!(
        "{} is truncated or damaged ({}); build or copy it again",
        Escaped(&path),
        Escaped(&cause)
    ))
}
