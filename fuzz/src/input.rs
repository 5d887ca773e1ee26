//! Cuts the fuzzer's bytes into a target's arguments.

/// An input whose first byte says which of a target's parsers gets the rest.
pub fn tagged(tag: u8, rest: impl AsRef<[u8]>) -> Vec<u8> {
    [&[tag], rest.as_ref()].concat()
}

/// The steps that a hostile peer takes. Each read gives `None` where the input ends.
pub struct Script<'a>(pub &'a [u8]);

impl<'a> Script<'a> {
    pub fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    /// Little-endian, in `width` bytes.
    pub fn number(&mut self, width: usize) -> Option<usize> {
        Some(self.0.split_off(..width)?.iter().rfold(0, |sum, byte| sum << 8 | usize::from(*byte)))
    }

    /// Bytes that are preceded by their length, which takes one byte.
    pub fn bytes(&mut self) -> Option<&'a [u8]> {
        let length = self.number(1)?;
        self.0.split_off(..length)
    }
}
