//! The entries of one node of the index, in memory just as they are stored:
//!
//! ```text
//! key's length u16 | value's length u16 | key | value | …
//! ```

const HEADER: usize = 4;
/// No key or value is longer, so a node stays far below 64K.
pub const MAX_FIELD: usize = 4096;

/// In the order of their keys.
#[derive(Default)]
pub struct Entries {
    bytes: Vec<u8>,
    starts: Vec<u16>,
}

impl Entries {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (mut starts, mut rest, mut last) = (Vec::new(), bytes, None);
        while !rest.is_empty() {
            starts.push(u16::try_from(bytes.len() - rest.len()).ok()?);
            let (key, _, after) = split(rest)?;
            if last.replace(key) >= Some(key) {
                return None;
            }
            rest = after;
        }
        Some(Self { bytes: bytes.to_vec(), starts })
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn count(&self) -> usize {
        self.starts.len()
    }

    pub fn get(&self, index: usize) -> (&[u8], &[u8]) {
        self.at(self.starts[index])
    }

    fn at(&self, start: u16) -> (&[u8], &[u8]) {
        let (key, value, _) = split(&self.bytes[start.into()..]).expect("an entry starts here");
        (key, value)
    }

    /// The index of this key, or else the index at which it belongs.
    pub fn find(&self, key: &[u8]) -> Result<usize, usize> {
        self.starts.binary_search_by(|start| self.at(*start).0.cmp(key))
    }

    fn start(&self, index: usize) -> usize {
        self.starts.get(index).map_or(self.bytes.len(), |start| usize::from(*start))
    }

    pub(crate) fn insert(&mut self, index: usize, key: &[u8], value: &[u8]) {
        let (start, size, end) =
            (self.start(index), HEADER + key.len() + value.len(), self.bytes.len());
        if self.bytes.capacity() < end + size {
            // Doubling would waste much of the cache.
            self.bytes.reserve_exact(size + 512);
        }
        self.bytes.resize(end + size, 0);
        self.bytes.copy_within(start..end, start + size);
        let entry = &mut self.bytes[start..start + size];
        entry[..2].copy_from_slice(&(key.len() as u16).to_le_bytes());
        entry[2..HEADER].copy_from_slice(&(value.len() as u16).to_le_bytes());
        entry[HEADER..][..key.len()].copy_from_slice(key);
        entry[HEADER + key.len()..].copy_from_slice(value);
        self.starts[index..].iter_mut().for_each(|later| *later += size as u16);
        self.starts.insert(index, start as u16);
    }

    pub(crate) fn remove(&mut self, index: usize) {
        let size = self.bytes.drain(self.start(index)..self.start(index + 1)).len();
        self.starts.remove(index);
        self.starts[index..].iter_mut().for_each(|later| *later -= size as u16);
    }

    pub(crate) fn set_value(&mut self, index: usize, value: &[u8]) {
        let (end, (key, old)) = (self.start(index + 1), self.get(index));
        if old.len() == value.len() {
            return self.bytes[end - value.len()..end].copy_from_slice(value);
        }
        let key = key.to_vec();
        self.remove(index);
        self.insert(index, &key, value);
    }

    /// Takes away the upper half, by size. There must be at least two entries.
    pub(crate) fn split_off_half(&mut self) -> Self {
        let middle = self.starts.partition_point(|it| usize::from(*it) < self.bytes.len() / 2);
        let starts = self.starts.split_off(middle.clamp(1, self.count() - 1));
        let bytes = self.bytes.split_off(starts[0].into());
        self.bytes.shrink_to_fit();
        Self { bytes, starts: starts.iter().map(|start| start - starts[0]).collect() }
    }
}

/// The first entry's key and value, and what follows it.
fn split(bytes: &[u8]) -> Option<(&[u8], &[u8], &[u8])> {
    let (&[a, b, c, d], rest) = bytes.split_first_chunk()?;
    let (key, rest) = rest.split_at_checked(u16::from_le_bytes([a, b]).into())?;
    let (value, rest) = rest.split_at_checked(u16::from_le_bytes([c, d]).into())?;
    Some((key, value, rest))
}
