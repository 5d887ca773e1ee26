//! A journal: a file of sealed records, each bound to the one before.
//!
//! A record fills whole sectors and is written over zeros. So a write that a crash cut short leaves
//! a sector of zeros, which tells it apart from damage.
//!
//! ```text
//! sectors u32 | !sectors u32 | sealed(epoch 16 | length u32 | payload | zeros) | tag | nonce
//! ```

use std::io::{BufReader, Read};

use donjon_platforms::LauncherLink;
use donjon_protocol::control::Ask;
use donjon_protocol::crypto::{Nonce, Secret};
use donjon_protocol::encoding::each_write;
use donjon_protocol::fault::Fault;
use donjon_protocol::session::CHUNK;
use minicbor::{Decode, Encode};

use crate::cipher::{self, DerivedCipher};
use crate::disk;

const SECTOR: usize = 512;
const HEADER: usize = 8;
const PREFIX: usize = 16 + 4;
pub const MAX_PAYLOAD: usize = 2 << 20;
const MAX_RECORD: usize = MAX_PAYLOAD + SECTOR;

/// Where a journal ends.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Journal {
    #[n(0)]
    id: Nonce,
    #[n(1)]
    pub records: u64,
    #[n(2)]
    pub size: u64,
    #[n(3)]
    last_tag: Nonce,
}

impl Journal {
    pub fn create(host: &LauncherLink) -> Result<Self, Fault> {
        let journal = Self::start_of(Nonce::random());
        journal.truncate(host)?;
        Ok(journal)
    }

    fn start_of(id: Nonce) -> Self {
        Self { id, records: 0, size: 0, last_tag: Nonce::default() }
    }

    pub fn file(&self) -> String {
        format!("journal-{}", self.id)
    }

    fn cipher(&self, key: &Secret) -> DerivedCipher {
        DerivedCipher::new(key, "donjon journal 1", &self.id)
    }

    /// Drops whatever lies past the end, and syncs the file.
    pub fn truncate(&self, host: &LauncherLink) -> Result<(), Fault> {
        disk::change(host, &Ask::Truncate { file: self.file(), length: self.size })
    }

    /// Syncs the file, and changes none of it.
    pub fn sync(&self, host: &LauncherLink) -> Result<(), Fault> {
        let (file, bytes) = (self.file(), Vec::new().into());
        disk::change(host, &Ask::Write { file, offset: self.size, bytes, sync: true })
    }

    pub fn append(&mut self, writer: AppendContext, payload: impl Payload) -> Result<(), Fault> {
        let mut length = 0;
        payload.each_piece(|piece| length += piece.len());
        if length > MAX_PAYLOAD {
            return Err(Fault::limit("a sealed record is larger than 2M"));
        }
        let size = (HEADER + PREFIX + length + cipher::OVERHEAD).next_multiple_of(SECTOR);
        let sectors = (size / SECTOR) as u32;
        let mut record = Vec::with_capacity(size);
        record.extend(sectors.to_le_bytes());
        record.extend((!sectors).to_le_bytes());
        record.extend(writer.epoch.0);
        record.extend((length as u32).to_le_bytes());
        payload.each_piece(|piece| record.extend_from_slice(piece));
        record.resize(size - cipher::OVERHEAD, 0);
        self.cipher(writer.key).seal(&self.last_tag.0, &mut record, HEADER);

        let tag = cipher::tag(&record);
        let (file, offset, bytes) = (self.file(), self.size, record.into());
        disk::change(writer.host, &Ask::Write { file, offset, bytes, sync: writer.sync })?;
        self.advance(size, tag);
        Ok(())
    }

    fn advance(&mut self, size: usize, tag: [u8; cipher::TAG_LEN]) {
        self.records += 1;
        self.size += size as u64;
        self.last_tag = Nonce(tag);
    }

    pub fn read<'a>(&self, host: &'a LauncherLink, key: &Secret) -> JournalReader<'a> {
        let file = disk::SealedFileReader { host, file: self.file(), offset: 0 };
        JournalReader {
            file: BufReader::with_capacity(256 << 10, file),
            cipher: self.cipher(key),
            position: Self::start_of(self.id),
            end: self.clone(),
            record: Vec::new(),
            copied: None,
        }
    }

    /// Checks the whole file, and takes in the records that were appended in `epoch`.
    pub fn recover(
        &mut self,
        host: &LauncherLink,
        key: &Secret,
        epoch: Nonce,
    ) -> Result<(), Fault> {
        let mut records = self.read(host, key);
        records.by_ref().try_for_each(|record| record.map(drop))?;
        while records.advance()?.is_some_and(|(written_in, _)| written_in == epoch) {
            *self = records.position.clone();
        }
        records.check_unused_space()
    }
}

/// What a record holds. The pieces are visited twice, and must be the same both times.
pub trait Payload {
    fn each_piece(&self, visit: impl FnMut(&[u8]));
}

impl<T: AsRef<[u8]> + ?Sized> Payload for &T {
    fn each_piece(&self, mut visit: impl FnMut(&[u8])) {
        visit(self.as_ref());
    }
}

/// Encoded straight into the record, which spares a copy.
pub struct Encoded<T>(pub T);

impl<T: Encode<()>> Payload for Encoded<T> {
    fn each_piece(&self, visit: impl FnMut(&[u8])) {
        each_write(&self.0, visit);
    }
}

pub struct AppendContext<'a> {
    pub host: &'a LauncherLink,
    pub key: &'a Secret,
    /// Names the root under which a record was appended.
    pub epoch: Nonce,
    pub sync: bool,
}

/// The payloads of a journal. The caller must stop at the first error.
pub struct JournalReader<'a> {
    file: BufReader<disk::SealedFileReader<'a>>,
    cipher: DerivedCipher,
    position: Journal,
    end: Journal,
    record: Vec<u8>,
    /// For [`JournalReader::copy`]: the records that have been read, still sealed.
    copied: Option<Vec<u8>>,
}

impl Iterator for JournalReader<'_> {
    type Item = Result<Vec<u8>, Fault>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.position.records >= self.end.records {
            return None;
        }
        Some(self.advance().and_then(|record| match record {
            None => Err(disk::unusable(&self.end.file(), "is cut short")),
            Some(_) if self.position.records == self.end.records && self.position != self.end => {
                Err(disk::unusable(&self.end.file(), "is from another copy of this state"))
            }
            Some((_, payload)) => Ok(payload),
        }))
    }
}

impl JournalReader<'_> {
    /// Shows `visit` the file up to its end, in at least one piece. Each has been checked.
    pub fn copy(
        mut self,
        mut visit: impl FnMut(Vec<u8>) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        loop {
            self.copied.get_or_insert_default();
            let is_last = self.next().transpose()?.is_none();
            self.copied.take_if(|it| is_last || it.len() >= CHUNK).map_or(Ok(()), &mut visit)?;
            if is_last {
                return Ok(());
            }
        }
    }

    /// The next record's epoch and payload, or `None` if that record was never written whole.
    fn advance(&mut self) -> Result<Option<(Nonce, Vec<u8>)>, Fault> {
        self.record.clear();
        if !self.fill(SECTOR)? || is_blank(&self.record) {
            return Ok(None);
        }
        let sectors = u32::from_le_bytes(self.record[..4].try_into().expect("four bytes"));
        let size = sectors as usize * SECTOR;
        if self.record[4..HEADER] != (!sectors).to_le_bytes() || size == 0 || size > MAX_RECORD {
            return Err(self.damaged());
        }
        if !self.fill(size - SECTOR)? || self.record.chunks(SECTOR).any(is_blank) {
            return Ok(None);
        }
        self.copied.iter_mut().for_each(|copied| copied.extend(&self.record));
        let tag = cipher::tag(&self.record);
        let plain = self.cipher.open(&self.position.last_tag.0, &mut self.record[HEADER..]);
        let parsed = plain.and_then(|plain| {
            let (epoch, rest) = plain.split_first_chunk()?;
            let (length, rest) = rest.split_first_chunk()?;
            Some((Nonce(*epoch), rest.get(..u32::from_le_bytes(*length) as usize)?.to_vec()))
        });
        let parsed = parsed.ok_or_else(|| self.damaged())?;
        self.position.advance(size, tag);
        Ok(Some(parsed))
    }

    /// Past the end, each sector is zeros or part of a torn record.
    fn check_unused_space(&mut self) -> Result<(), Fault> {
        loop {
            self.record.clear();
            if !self.fill(SECTOR)? {
                return Ok(());
            }
            if (1..SECTOR / 2).contains(&self.record.iter().filter(|byte| **byte != 0).count()) {
                return Err(self.damaged());
            }
        }
    }

    fn fill(&mut self, length: usize) -> Result<bool, Fault> {
        let read = (&mut self.file).take(length as u64).read_to_end(&mut self.record);
        Ok(read.map_err(|error| disk::unreadable(&self.end.file(), &error))? == length)
    }

    fn damaged(&self) -> Fault {
        disk::unusable(&self.end.file(), &format!("is damaged after byte {}", self.position.size))
    }
}

fn is_blank(sector: &[u8]) -> bool {
    sector.iter().all(|byte| *byte == 0)
}
