//! The sealed folder of a VM without a launcher, on a raw disk.
//!
//! The kernel mounts nothing of it, since its file systems are not made for a hostile disk. The
//! files are sealed already, so nothing here is encrypted.

mod space;
mod table;

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use donjon_protocol::control::{Ask, MAX_SEALED_FILES, MAX_TRANSFER, Reply, is_sealed_file_name};
use donjon_protocol::crypto::Nonce;
use rustix::io::Errno;

use self::space::ChunkMap;
use self::table::{CHUNK, DiskContents, DiskFile, DiskTable, FIRST_CHUNK};
use crate::failure::{self, Because, BootFailure, DAMAGED_DISK, FAILED_DISK};
use crate::{names_in, poll_for};

/// Kept free, so that the store's root can be replaced on a full disk.
const RESERVE: u64 = 2 * MAX_TRANSFER as u64;
/// Begins the name of a file of a restore that is under way. No name of the core's has it.
const STAGED: char = '+';
/// NVMe disks appear in the background.
pub(crate) const DISK_PATIENCE: Duration = Duration::from_secs(10);

pub struct StateDisk {
    device: File,
    table: DiskTable,
    chunks: ChunkMap,
    /// Whether the table differs from the one on the disk.
    is_changed: bool,
    /// The chunks that the table on the disk may still refer to. They are not yet free.
    released: Vec<u32>,
}

impl StateDisk {
    /// The one disk that has state, or else the one that is blank. No other is ever written.
    pub(crate) fn find() -> Result<Self, BootFailure> {
        let with = |wanted: DiskContents| {
            let open = |name| File::options().read(true).write(true).open(format!("/dev/{name}"));
            let disks = names_in("/sys/block").into_iter().flat_map(open);
            Some(Vec::from_iter(disks.filter(|disk| DiskContents::of(disk) == wanted)))
                .filter(|disks| !disks.is_empty())
        };
        // A blank disk is taken only once it is plain that no other has the state.
        let mut found = match poll_for(DISK_PATIENCE, || with(DiskContents::State)) {
            Some(found) => found,
            None if with(DiskContents::Unreadable).is_some() => return Err(FAILED_DISK.into()),
            None => with(DiskContents::Blank).ok_or(failure::NO_DISK)?,
        };
        Self::open(found.pop().filter(|_| found.is_empty()).ok_or(failure::SEVERAL_DISKS)?)
    }

    /// `device` has state, or is blank.
    pub fn open(mut device: File) -> Result<Self, BootFailure> {
        let size = device.seek(SeekFrom::End(0)).because(FAILED_DISK)?;
        if size < FIRST_CHUNK + 2 * RESERVE {
            return Err(failure::SMALL_DISK.into());
        }
        let table = match DiskContents::of(&device) {
            DiskContents::Blank => DiskTable::default(),
            _ => DiskTable::read(&device)?,
        };
        let chunks = ChunkMap::of(&table, (size - FIRST_CHUNK) / CHUNK).ok_or(DAMAGED_DISK)?;
        // Both slots are written anew, since a crash may have left one of them behind.
        let mut disk = Self { device, table, chunks, is_changed: true, released: Vec::new() };
        disk.discard_staged().because(FAILED_DISK)?;
        Ok(disk)
    }

    /// Fails for an ask that is not about files.
    pub fn serve(&mut self, ask: Ask) -> io::Result<Reply> {
        match ask {
            Ask::List => return Ok(Reply::Names(self.names().cloned().collect())),
            Ask::Space => return Ok(Reply::Space(self.space())),
            Ask::Read { file, offset, length } => {
                return Ok(Reply::Bytes(self.read(checked(&file)?, offset, length)?.into()));
            }
            Ask::Write { file, offset, bytes, sync } => {
                self.write(checked(&file)?, offset, &bytes, sync)?;
                if !sync {
                    return Ok(Reply::Done);
                }
            }
            Ask::Truncate { file, length } => self.truncate(checked(&file)?, length)?,
            Ask::Replace { file, bytes } => self.replace(checked(&file)?, &bytes)?,
            Ask::Remove { file } => self.remove(checked(&file)?).ok_or(Errno::NOENT)?,
            _ => return Err(io::ErrorKind::Unsupported.into()),
        }
        self.sync().map(|()| Reply::Done)
    }

    pub fn space(&self) -> u64 {
        self.chunks.free_bytes().saturating_sub(RESERVE)
    }

    pub fn usage(&self) -> u64 {
        self.table.files.values().map(|file| file.length).sum()
    }

    pub fn has_state(&self) -> bool {
        self.names().next().is_some()
    }

    pub fn last_restore(&self) -> Option<Nonce> {
        self.table.restored
    }

    /// Adds to the end of a backup's file, which the core does not see yet.
    pub fn stage(&mut self, name: &str, bytes: &[u8]) -> io::Result<()> {
        let name = format!("{STAGED}{}", checked(name)?);
        let length = self.create(&name)?;
        self.write(&name, length, bytes, false)
    }

    pub fn discard_staged(&mut self) -> io::Result<()> {
        self.remove_where(|name| name.starts_with(STAGED));
        self.sync()
    }

    /// Puts the staged files in the place of all others, in one step.
    pub fn adopt_staged(&mut self, restore: Nonce) -> io::Result<()> {
        self.remove_where(|name| !name.starts_with(STAGED));
        let staged = std::mem::take(&mut self.table.files).into_iter();
        self.table.files = staged.map(|(name, file)| (name[1..].into(), file)).collect();
        (self.table.restored, self.is_changed) = (Some(restore), true);
        self.sync()
    }

    pub fn clear(&mut self) -> io::Result<()> {
        self.remove_where(|_| true);
        self.sync()
    }

    fn names(&self) -> impl Iterator<Item = &String> {
        self.table.files.keys().filter(|name| !name.starts_with(STAGED))
    }

    fn read(&self, name: &str, offset: u64, length: u32) -> io::Result<Vec<u8>> {
        let file = self.table.files.get(name).ok_or(Errno::NOENT)?;
        let length = file.length.saturating_sub(offset).min(length.into()).min(MAX_TRANSFER as u64);
        let (mut bytes, mut done) = (vec![0; length as usize], 0);
        for (place, length) in file.pieces(offset..offset + length) {
            self.device.read_exact_at(&mut bytes[done..][..length], place)?;
            done += length;
        }
        Ok(bytes)
    }

    fn write(&mut self, name: &str, offset: u64, bytes: &[u8], sync: bool) -> io::Result<()> {
        let file = self.table.files.get_mut(name).ok_or(Errno::NOENT)?;
        let end = offset.checked_add(bytes.len() as u64).ok_or(Errno::FBIG)?;
        self.chunks.grow(file, end, RESERVE).ok_or(Errno::NOSPC)?;
        write_zeros(&self.device, file, file.length..offset)?;
        write_at(&self.device, file, offset, bytes)?;
        if end > file.length {
            // Zeros up to the end of the chunk spare the next small writes a new table.
            let padded = if sync { end.next_multiple_of(CHUNK) } else { end };
            write_zeros(&self.device, file, end..padded)?;
            (file.length, self.is_changed) = (padded, true);
        }
        Ok(())
    }

    /// Gives the length of the file, which may exist already.
    fn create(&mut self, name: &str) -> io::Result<u64> {
        if let Some(file) = self.table.files.get(name) {
            return Ok(file.length);
        } else if self.table.files.len() >= 2 * MAX_SEALED_FILES {
            return Err(Errno::DQUOT.into());
        }
        self.table.files.insert(name.into(), DiskFile::default());
        self.is_changed = true;
        Ok(0)
    }

    fn truncate(&mut self, name: &str, length: u64) -> io::Result<()> {
        if self.create(name)? <= length {
            return self.write(name, length, &[], false);
        }
        let file = self.table.files.get_mut(name).ok_or(Errno::NOENT)?;
        let mut to_keep = length.div_ceil(CHUNK) as u32;
        for extent in &mut file.extents {
            let kept = to_keep.min(extent.len() as u32);
            self.released.extend((extent.start..extent.end).skip(kept as usize));
            (extent.end, to_keep) = (extent.start + kept, to_keep - kept);
        }
        file.extents.retain(|extent| !extent.is_empty());
        (file.length, self.is_changed) = (length, true);
        Ok(())
    }

    fn replace(&mut self, name: &str, bytes: &[u8]) -> io::Result<()> {
        let mut file = DiskFile { length: bytes.len() as u64, extents: Vec::new() };
        self.chunks.grow(&mut file, bytes.len() as u64, 0).ok_or(Errno::NOSPC)?;
        let written = write_at(&self.device, &file, 0, bytes);
        written.inspect_err(|_| self.chunks.release(file.chunks()))?;
        let old = self.table.files.insert(name.into(), file).unwrap_or_default();
        self.released.extend(old.chunks());
        self.is_changed = true;
        self.sync()?;
        // The previous root may hold a key under a wrap that the new one has dropped.
        write_zeros(&self.device, &old, 0..old.length)
    }

    fn remove(&mut self, name: &str) -> Option<()> {
        self.released.extend(self.table.files.remove(name)?.chunks());
        self.is_changed = true;
        Some(())
    }

    fn remove_where(&mut self, is_unwanted: impl Fn(&str) -> bool) {
        let names = Vec::from_iter(self.table.files.keys().filter(|it| is_unwanted(it)).cloned());
        names.iter().for_each(|name| _ = self.remove(name));
    }

    /// The files' bytes go first, so that no table refers to what a crash has lost.
    fn sync(&mut self) -> io::Result<()> {
        self.device.sync_data()?;
        if self.is_changed {
            self.table.write(&self.device)?;
            self.chunks.release(self.released.drain(..));
            self.is_changed = false;
        }
        Ok(())
    }
}

fn checked(name: &str) -> io::Result<&str> {
    if is_sealed_file_name(name) { Ok(name) } else { Err(Errno::INVAL.into()) }
}

fn write_at(device: &File, file: &DiskFile, offset: u64, mut bytes: &[u8]) -> io::Result<()> {
    for (place, length) in file.pieces(offset..offset + bytes.len() as u64) {
        device.write_all_at(&bytes[..length], place)?;
        bytes = &bytes[length..];
    }
    Ok(())
}

fn write_zeros(device: &File, file: &DiskFile, part: Range<u64>) -> io::Result<()> {
    part.clone().step_by(CHUNK as usize).try_for_each(|offset| {
        write_at(device, file, offset, &vec![0; CHUNK.min(part.end - offset) as usize])
    })
}
