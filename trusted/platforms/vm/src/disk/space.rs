//! Which chunks of a state disk are free.

use super::table::{CHUNK, DiskFile, DiskTable};

/// 4 TB. The host says how large the disk is, and each chunk takes a byte of memory.
const MAX_CHUNKS: u64 = 1 << 24;

pub struct ChunkMap {
    is_used: Vec<bool>,
    free: u64,
    /// Where the search for a free chunk goes on.
    next: usize,
}

impl ChunkMap {
    /// `None` if the table has a chunk twice, one that the disk lacks, or too few for a file.
    pub fn of(table: &DiskTable, chunks: u64) -> Option<Self> {
        let free = chunks.min(MAX_CHUNKS);
        let mut map = Self { is_used: vec![false; free as usize], free, next: 0 };
        for file in table.files.values() {
            file.chunks().try_for_each(|chunk| map.take(chunk as usize))?;
            (file.length.div_ceil(CHUNK) <= file.chunk_count()).then_some(())?;
        }
        Some(map)
    }

    pub fn free_bytes(&self) -> u64 {
        self.free * CHUNK
    }

    fn take(&mut self, chunk: usize) -> Option<()> {
        *self.is_used.get_mut(chunk).filter(|is_used| !**is_used)? = true;
        self.free -= 1;
        Some(())
    }

    /// Gives `file` the chunks for `length` bytes, if `spare` bytes are then still free.
    pub fn grow(&mut self, file: &mut DiskFile, length: u64, spare: u64) -> Option<()> {
        let needed = length.div_ceil(CHUNK).saturating_sub(file.chunk_count());
        (needed == 0 || needed <= self.free.saturating_sub(spare / CHUNK)).then_some(())?;
        for _ in 0..needed {
            if let Some(last) = file.extents.last_mut().filter(|it| it.start < it.end)
                && self.take(last.end as usize).is_some()
            {
                last.end += 1;
                continue;
            }
            let mut in_turn = (self.next..self.is_used.len()).chain(0..self.next);
            self.next = in_turn.find(|chunk| self.take(*chunk).is_some())?;
            file.extents.push(self.next as u32..self.next as u32 + 1);
        }
        Some(())
    }

    pub fn release(&mut self, chunks: impl IntoIterator<Item = u32>) {
        for chunk in chunks {
            self.is_used[chunk as usize] = false;
            self.free += 1;
        }
    }
}
