//! Takes one function out of a chunk that this enclave has compiled. The format is `ldump.c`'s.

use std::ops::Range;

/// The signature, the versions, the sizes and the sample numbers. The upvalues' count follows.
const HEADER: usize = 31;
const NUMBERS: [u8; 2] = [3, 19];
const STRINGS: [u8; 2] = [4, 20];

pub struct Chunk {
    full: Dump,
    stripped: Dump,
}

struct Dump {
    bytes: Vec<u8>,
    /// Inner functions come first, and the main one last.
    functions: Vec<Prototype>,
}

struct Prototype {
    /// The name of the source, which only the main function has.
    source: Range<usize>,
    /// All that follows the name.
    rest: Range<usize>,
    lines: (u64, u64),
    upvalues: usize,
}

impl Chunk {
    pub fn new(full: Vec<u8>, stripped: Vec<u8>) -> Option<Self> {
        Some(Self { full: Dump::new(full)?, stripped: Dump::new(stripped)? })
    }

    /// The dump of the function with these lines and this many upvalues. If several fit, `likeness`
    /// chooses among them; it is only compared, never loaded.
    pub fn function(&self, lines: (u64, u64), upvalues: usize, likeness: &[u8]) -> Option<Vec<u8>> {
        let both = self.full.functions.iter().zip(&self.stripped.functions);
        let mut fitting: Vec<_> =
            both.filter(|(it, _)| it.lines == lines && it.upvalues == upvalues).collect();
        if fitting.len() > 1 {
            fitting.retain(|(_, it)| likeness.ends_with(&self.stripped.bytes[it.rest.clone()]));
        }
        let ((found, _), bytes) = (fitting.first()?, &self.full.bytes);
        let source = &bytes[self.full.functions.last()?.source.clone()];
        Some(
            [&bytes[..HEADER], &[upvalues.try_into().ok()?], source, &bytes[found.rest.clone()]]
                .concat(),
        )
    }
}

impl Dump {
    fn new(bytes: Vec<u8>) -> Option<Self> {
        let mut functions = Vec::new();
        let mut reader = DumpReader { bytes: &bytes, at: HEADER + 1 };
        reader.function(&mut functions)?;
        (reader.at == bytes.len()).then_some(Self { bytes, functions })
    }
}

struct DumpReader<'a> {
    bytes: &'a [u8],
    at: usize,
}

impl DumpReader<'_> {
    fn function(&mut self, functions: &mut Vec<Prototype>) -> Option<()> {
        let start = self.at;
        self.string()?;
        let source = start..self.at;
        let lines = (self.size()? as u64, self.size()? as u64);
        self.at += 3; // Parameters, varargs and registers.
        self.array(4)?; // Instructions.
        self.each(Self::constant)?;
        let upvalues = self.array(3)?;
        self.each(|reader| reader.function(functions))?;
        self.array(1)?; // Line numbers, relative and then absolute.
        self.each(|reader| reader.size().and(reader.size()).map(drop))?;
        self.each(|local| local.string().and(local.size()).and(local.size()).map(drop))?;
        self.each(Self::string)?; // The upvalues' names.
        functions.push(Prototype { rest: source.end..self.at, source, lines, upvalues });
        Some(())
    }

    fn constant(&mut self) -> Option<()> {
        match self.byte()? {
            kind if STRINGS.contains(&kind) => self.string()?,
            kind if NUMBERS.contains(&kind) => self.at += 8,
            _ => {}
        }
        Some(())
    }

    fn each(&mut self, mut item: impl FnMut(&mut Self) -> Option<()>) -> Option<()> {
        (0..self.size()?).try_for_each(|_| item(self))
    }

    fn array(&mut self, item_size: usize) -> Option<usize> {
        self.size().inspect(|count| self.at += count * item_size)
    }

    fn string(&mut self) -> Option<()> {
        self.size().map(|size| self.at += size.saturating_sub(1))
    }

    /// Reads a size: seven bits in each byte, with the top bit set in the last.
    fn size(&mut self) -> Option<usize> {
        let mut size = 0;
        loop {
            let byte = self.byte()?;
            size = size << 7 | usize::from(byte & 0x7f);
            if byte & 0x80 != 0 {
                return Some(size);
            }
        }
    }

    fn byte(&mut self) -> Option<u8> {
        self.at += 1;
        self.bytes.get(self.at - 1).copied()
    }
}
