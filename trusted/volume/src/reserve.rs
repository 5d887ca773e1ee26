//! Files of zeros that are removed when others have filled the host's disk. Deleting a file also
//! takes a write, and these make space for that write.

use std::collections::BTreeSet;

use donjon_store::SegmentFiles;
use donjon_tree::SEGMENT_PREFIX;

/// The number of files. Each is twice as large as the one before.
const PARTS: u32 = 6;
const SMALLEST: u64 = 256 << 10;

pub struct Reserve {
    parts: BTreeSet<u32>,
}

fn name(part: u32) -> String {
    format!("{SEGMENT_PREFIX}reserve-{part}")
}

impl Reserve {
    /// Finds the reserve's files, and takes their names out of `files`.
    pub fn among(files: &mut BTreeSet<String>) -> Self {
        Self { parts: (0..PARTS).filter(|part| files.remove(&name(*part))).collect() }
    }

    pub fn size(&self) -> u64 {
        self.parts.iter().map(|part| SMALLEST << part).sum()
    }

    /// Removes the smallest file. Returns whether there was one.
    pub fn spend(&mut self, files: &SegmentFiles) -> bool {
        self.parts.pop_first().inspect(|part| files.remove(&name(*part))).is_some()
    }

    /// Takes one step towards the wanted size. Returns whether the reserve has changed.
    pub fn adjust(
        &mut self,
        files: &SegmentFiles,
        wanted: u64,
        fits: impl Fn(u64) -> bool,
    ) -> bool {
        if self.size() > 2 * wanted {
            return self.parts.pop_last().inspect(|part| files.remove(&name(*part))).is_some();
        }
        let Some(part) = (0..PARTS).find(|part| !self.parts.contains(part)) else { return false };
        let (file, size) = (name(part), SMALLEST << part);
        if self.size() + size > wanted || !fits(size) {
            return false;
        }
        let zeros = vec![0; SMALLEST as usize];
        let fill = |offset| files.write(&file, offset, &zeros);
        let made = (files.set_length(&file, 0))
            .and_then(|()| (0..size).step_by(SMALLEST as usize).try_for_each(fill))
            .and_then(|()| files.set_length(&file, size));
        match made {
            Ok(()) => _ = self.parts.insert(part),
            Err(_) => files.remove(&file),
        }
        made.is_ok()
    }
}
