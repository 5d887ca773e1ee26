//! What the journal `data` holds. Each record is a list of [`FolderChange`]s.

use std::path::{Path, PathBuf};

use donjon_protocol::encoding::Bytes;
use minicbor::{Decode, Encode};

/// Paths are absolute, and may be longer than a system call takes.
///
/// 0.1.0 missed some changes, so its journals need not add up. Whatever is in the way of a change
/// was removed unseen, and a missing folder above a file was made unseen. A change of mode, a
/// renaming or a removal is passed over if its subject is not there.
///
/// 0.1.0 passed over all that lay under such a folder, and its workload went on without it. So
/// what exists only by that rule is *invented*: a renaming is passed over if it would put something
/// invented in the place of something else, or something else under an invented or missing folder.
#[derive(Clone, Debug, Encode, Decode)]
pub enum FolderChange {
    /// Makes the file if need be, and sets its length.
    #[n(0)]
    Resize(#[cbor(n(0), with = "path")] PathBuf, #[n(1)] u64),
    /// Makes the file if need be.
    #[n(1)]
    Write(#[cbor(n(0), with = "path")] PathBuf, #[n(1)] u64, #[n(2)] Bytes),
    #[n(2)]
    Directory(#[cbor(n(0), with = "path")] PathBuf),
    #[n(3)]
    Rename(#[cbor(n(0), with = "path")] PathBuf, #[cbor(n(1), with = "path")] PathBuf),
    /// A folder is removed with all that is in it.
    #[n(4)]
    Remove(#[cbor(n(0), with = "path")] PathBuf),
    /// Permissions to which a file adds 0600 and a folder 0700. Only 0.1.0 wrote it.
    #[n(5)]
    LooseMode(#[cbor(n(0), with = "path")] PathBuf, #[n(1)] u32),
    /// The exact permissions. Without this change, a file has 0644 and a folder 0755. Its subject
    /// is no longer invented.
    #[n(6)]
    Mode(#[cbor(n(0), with = "path")] PathBuf, #[n(1)] u32),
}

impl FolderChange {
    /// An upper bound on the size of the encoded change.
    pub fn size(&self) -> usize {
        let size = |path: &Path| path.as_os_str().len() + 32;
        match self {
            Self::Write(path, _, bytes) => size(path) + bytes.len(),
            Self::Rename(from, to) => size(from) + size(to),
            Self::Resize(path, _) | Self::LooseMode(path, _) | Self::Mode(path, _) => size(path),
            Self::Directory(path) | Self::Remove(path) => size(path),
        }
    }
}

/// A path is encoded as text if it is UTF-8, as in 0.1.0, and as bytes if not.
mod path {
    use std::ffi::OsStr;
    use std::os::unix::ffi::OsStrExt;
    use std::path::{Path, PathBuf};

    use minicbor::data::Type;
    use minicbor::encode::{self, Write};
    use minicbor::{Decoder, Encoder};

    pub fn encode<C, W: Write>(
        path: &Path,
        encoder: &mut Encoder<W>,
        _: &mut C,
    ) -> Result<(), encode::Error<W::Error>> {
        match path.to_str() {
            Some(text) => encoder.str(text)?.ok(),
            None => encoder.bytes(path.as_os_str().as_bytes())?.ok(),
        }
    }

    pub fn decode<C>(decoder: &mut Decoder, _: &mut C) -> Result<PathBuf, minicbor::decode::Error> {
        match decoder.datatype()? {
            Type::Bytes => Ok(OsStr::from_bytes(decoder.bytes()?).into()),
            _ => Ok(decoder.str()?.into()),
        }
    }
}
