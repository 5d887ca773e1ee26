//! Reads the segments as they lie on the disk, for a backup.

use donjon_protocol::fault::Fault;

use crate::cipher::SegmentCipher;
use crate::{Result, SealedTree, unusable};

const STEP: u64 = 256 << 10;

impl SealedTree {
    /// The segment files that the tree needs, and how many bytes of each.
    pub fn files(&self) -> impl Iterator<Item = (&str, u64)> {
        let segments = self.segments().table.values().filter(|it| it.flushed() > 0);
        segments.map(|it| (it.cipher.file.as_str(), it.flushed()))
    }

    /// Passes each of those files to `visit`, a piece at a time. Damage may lie in garbage, so it
    /// does not end the copy: the first damage found is returned.
    pub fn copy_files(
        &self,
        mut visit: impl FnMut(&str, Vec<u8>) -> Result<()>,
    ) -> Result<Option<Fault>> {
        let mut damage = None;
        for segment in self.segments().table.values() {
            let (cipher, end) = (&segment.cipher, segment.flushed());
            let mut offset = 0;
            while offset < end {
                let length = STEP.min(end - offset) as usize;
                let mut bytes = self.segments().disk.read(&cipher.file, offset, length)?;
                if bytes.len() != length {
                    return Err(unusable(&cipher.file, "is cut short"));
                }
                match cipher.authentic_length(offset, bytes.clone()) {
                    0 => _ = damage.get_or_insert_with(|| cipher.damaged(offset).into()),
                    whole => bytes.truncate(whole),
                }
                offset += bytes.len() as u64;
                visit(&cipher.file, bytes)?;
            }
        }
        Ok(damage)
    }
}

impl SegmentCipher {
    /// The length of the whole, authentic objects with which `bytes` begin.
    fn authentic_length(&self, offset: u64, mut bytes: Vec<u8>) -> usize {
        let mut start = 0;
        while let Some((_, size)) = self.open_label(offset + start as u64, &bytes[start..])
            && let Some(object) = bytes.get_mut(start..start + size)
            && self.open_body(offset + start as u64, object).is_some()
        {
            start += size;
        }
        start
    }
}
