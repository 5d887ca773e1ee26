//! What a script asks for in its `#!` line.

/// Linux reads no more of a script.
pub const MAX_FIRST_LINE: usize = 256;

#[derive(Clone, Debug, PartialEq)]
pub struct Interpreter {
    /// The program that Linux starts, such as `/usr/bin/env`.
    pub path: String,
    /// The name of the program that reads the script in the end, such as `bash`.
    pub name: String,
}

impl Interpreter {
    /// `start` is the beginning of a file.
    pub fn of(start: &[u8]) -> Option<Self> {
        let line = start[..start.len().min(MAX_FIRST_LINE)].strip_prefix(b"#!")?;
        let line = str::from_utf8(line.split(|byte| matches!(byte, b'\n' | 0)).next()?).ok()?;
        let mut words = line.split([' ', '\t']).filter(|word| !word.is_empty());
        let path = words.next()?;
        let program = match path.rsplit('/').next()? {
            "env" => words.find(|word| !word.starts_with('-') && !word.contains('='))?,
            _ => path,
        };
        let name = program.rsplit('/').next().filter(|name| !matches!(*name, "" | "." | ".."))?;
        Some(Self { path: path.into(), name: name.into() })
    }
}
