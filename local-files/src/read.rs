//! Reads the files that people name. Each has a limit, since a wrong name can lead to any size.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use donjon_protocol::text::Size;
use zeroize::Zeroizing;

use crate::{At, FileError};

/// For a file of settings, or one that holds a secret.
pub const MAX_TEXT: u64 = 1 << 20;
/// A pipe or a device shows its size only by being read, so it gets no more than this.
const MAX_STREAM: u64 = 256 << 20;

/// Past `limit`, the error's kind is `FileTooLarge`.
pub fn read(path: &Path, limit: u64) -> Result<Vec<u8>, FileError> {
    let read = File::open(path).and_then(|file| match file.metadata()? {
        facts if !facts.is_file() && limit > MAX_STREAM => {
            read_stream(file, MAX_STREAM).map_err(|error| match error.kind() {
                io::ErrorKind::FileTooLarge => io::Error::other(format!(
                    "a pipe or device may give {}; save it as a file",
                    Size(MAX_STREAM)
                )),
                _ => error,
            })
        }
        facts if facts.len() > limit && facts.is_file() => Err(too_large(limit)),
        // The buffer has room for the whole file from the start, since growing it would leave a
        // copy of a secret behind.
        facts => fill(Vec::with_capacity(facts.len().min(limit) as usize), file, limit),
    });
    read.at("read", path)
}

pub fn read_stream(source: impl Read, limit: u64) -> io::Result<Vec<u8>> {
    fill(Vec::new(), source, limit)
}

fn fill(mut bytes: Vec<u8>, mut source: impl Read, limit: u64) -> io::Result<Vec<u8>> {
    source.by_ref().take(limit).read_to_end(&mut bytes)?;
    let is_cut = bytes.len() as u64 == limit && io::copy(&mut source.take(1), &mut io::sink())? > 0;
    if is_cut { Err(too_large(limit)) } else { Ok(bytes) }
}

fn too_large(limit: u64) -> io::Error {
    let problem = format!("it is larger than {}; is it the right file?", Size(limit));
    io::Error::new(io::ErrorKind::FileTooLarge, problem)
}

/// A file of up to [`MAX_TEXT`], which may hold secrets.
pub fn read_text(path: &Path) -> Result<Zeroizing<String>, FileError> {
    decode(&Zeroizing::new(read(path, MAX_TEXT)?)).map(Zeroizing::new).at("read", path)
}

/// UTF-8, or what a byte-order mark announces: PowerShell's `>` writes UTF-16.
pub fn decode(bytes: &[u8]) -> io::Result<String> {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, _, false) => Ok(text.into_owned()),
        _ => Err(io::Error::new(io::ErrorKind::InvalidData, "it is not text; save it as UTF-8")),
    }
}
