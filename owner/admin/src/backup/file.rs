//! The file of a backup: a sequence of frames, of which all but the first are encrypted.
//!
//! ```text
//! cover | head | bundle ... | piece ... | end
//! ```
//!
//! Each file has a key of its own, and a frame's nonce is its number. So no frame can be changed,
//! moved, left out or taken from another file, and a file that is cut short lacks its last frame.

use std::io::{self, Read, Write};

use aws_lc_rs::aead::{self, AES_256_GCM, Aad, LessSafeKey, UnboundKey};
use donjon_protocol::backup::{Piece, Summary};
use donjon_protocol::crypto::{Nonce, PublicKey, Secret};
use donjon_protocol::encoding::{Bytes, DecodeError, Stored, decode, encode, frame, read_frame};
use donjon_protocol::session::CHUNK;
use donjon_session::record::Packed;
use donjon_session::{Error, Result};
use minicbor::{Decode, Encode};

const MAX_COVER: usize = 1 << 10;
/// The head is the largest frame. It holds a label and the grants, of up to 4M each.
const MAX_FRAME: usize = 9 << 20;

/// What can be read without the owner's key.
#[derive(Encode, Decode)]
struct Cover {
    #[n(0)]
    owner: PublicKey,
    #[n(1)]
    salt: Nonce,
}

impl Stored for Cover {
    const FORMAT: &'static str = "backup";
}

/// Describes the backup. It does not say where the enclave ran, or what evidence its owner accepts.
#[derive(Clone, Debug, Encode, Decode)]
pub struct BackupHead {
    #[n(0)]
    pub packed: Packed,
    #[n(1)]
    pub summary: Summary,
    /// In seconds since 1970, by the owner's clock.
    #[n(2)]
    pub made: i64,
}

#[derive(Encode, Decode)]
enum BackupItem {
    #[n(0)]
    Head(#[n(0)] Box<BackupHead>),
    #[n(1)]
    Bundle(#[n(0)] Bytes),
    #[n(2)]
    Piece(#[n(0)] Piece),
    #[n(3)]
    End,
}

struct FrameCipher {
    key: LessSafeKey,
    frames: u64,
}

impl FrameCipher {
    fn new(owner: &Secret, cover: &Bytes) -> Self {
        let key = UnboundKey::new(&AES_256_GCM, &owner.derive("donjon backup 1", cover).0);
        Self { key: LessSafeKey::new(key.expect("the key has 32 bytes")), frames: 0 }
    }

    fn next_nonce(&mut self) -> aead::Nonce {
        let mut nonce = [0; aead::NONCE_LEN];
        nonce[..8].copy_from_slice(&self.frames.to_le_bytes());
        self.frames += 1;
        aead::Nonce::assume_unique_for_key(nonce)
    }
}

pub struct BackupWriter<W> {
    out: W,
    cipher: FrameCipher,
}

pub(super) fn unwritable(error: io::Error) -> Error {
    Error::Input(format!("cannot write the backup: {error}"))
}

impl<W: Write> BackupWriter<W> {
    pub fn begin(mut out: W, owner: &Secret, head: BackupHead) -> Result<Self> {
        let cover = Cover { owner: owner.public_key(), salt: Nonce::random() };
        let cover = Bytes::from(cover.to_stored());
        out.write_all(&frame(&cover)).map_err(unwritable)?;
        let mut writer = Self { out, cipher: FrameCipher::new(owner, &cover) };
        writer.put(&BackupItem::Head(head.into())).map_err(unwritable)?;
        Ok(writer)
    }

    fn put(&mut self, item: &BackupItem) -> io::Result<()> {
        let (mut bytes, nonce) = (encode(item), self.cipher.next_nonce());
        let sealed = self.cipher.key.seal_in_place_append_tag(nonce, Aad::empty(), &mut bytes);
        sealed.expect("an item is far below GCM's limit");
        self.out.write_all(&frame(&Bytes::from(bytes)))
    }

    /// The bundle comes before the first piece.
    pub fn bundle(&mut self) -> impl Write {
        BundleWriter(self)
    }

    pub fn add(&mut self, piece: Piece) -> Result<()> {
        self.put(&BackupItem::Piece(piece)).map_err(unwritable)
    }

    pub fn finish(mut self) -> Result<()> {
        self.put(&BackupItem::End).and_then(|()| self.out.flush()).map_err(unwritable)
    }
}

struct BundleWriter<'a, W>(&'a mut BackupWriter<W>);

impl<W: Write> Write for BundleWriter<'_, W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let bytes = &bytes[..bytes.len().min(CHUNK)];
        self.0.put(&BackupItem::Bundle(bytes.to_vec().into())).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Everything that this reader gives is authentic. The file is known to be whole only once
/// [`BackupReader::next_piece`] has given `None`.
pub struct BackupReader<R> {
    source: R,
    cipher: FrameCipher,
    /// The first item after the bundle, which had to be read to find the bundle's end.
    ahead: Option<BackupItem>,
}

fn damaged() -> Error {
    Error::Input("the backup is damaged or has been changed; use another copy".into())
}

fn unreadable(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::InvalidData => damaged(),
        io::ErrorKind::UnexpectedEof => {
            Error::Input("the backup is cut short; copy it again, or use another".into())
        }
        _ => Error::Input(format!("cannot read the backup: {error}")),
    }
}

impl<R: Read> BackupReader<R> {
    pub fn open(mut source: R, owner: &Secret) -> Result<(Self, BackupHead)> {
        let foreign = || Error::Input("this is not a backup; `donjon backup` makes one".into());
        let cover: Bytes =
            read_frame(&mut source, MAX_COVER).map_err(|error| match error.kind() {
                io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof => foreign(),
                _ => unreadable(error),
            })?;
        let made_by = match Cover::from_stored(&cover) {
            Ok(cover) => cover.owner,
            Err(newer @ DecodeError::Newer { .. }) => return Err(Error::Input(newer.to_string())),
            Err(_) => return Err(foreign()),
        };
        if made_by != owner.public_key() {
            return Err(Error::Untrusted(format!(
                "the backup belongs to {made_by}, and the owner's key here is {}; put the other \
                 key into DONJON_HOME as owner.pem",
                owner.public_key()
            )));
        }
        let mut reader = Self { source, cipher: FrameCipher::new(owner, &cover), ahead: None };
        match reader.next_item()? {
            BackupItem::Head(head) => Ok((reader, *head)),
            _ => Err(damaged()),
        }
    }

    fn next_item(&mut self) -> Result<BackupItem> {
        if let Some(item) = self.ahead.take() {
            return Ok(item);
        }
        let mut bytes: Bytes = read_frame(&mut self.source, MAX_FRAME).map_err(unreadable)?;
        let nonce = self.cipher.next_nonce();
        let plain = self.cipher.key.open_in_place(nonce, Aad::empty(), &mut bytes);
        plain.ok().and_then(|plain| decode(plain).ok()).ok_or_else(damaged)
    }

    pub fn bundle(&mut self) -> impl Read {
        BundleReader { reader: self, rest: io::Cursor::default() }
    }

    /// Passes over what is left of the bundle.
    pub fn next_piece(&mut self) -> Result<Option<Piece>> {
        loop {
            match self.next_item()? {
                BackupItem::Bundle(_) => {}
                BackupItem::Piece(piece) => return Ok(Some(piece)),
                BackupItem::End if self.source.read(&mut [0]).map_err(unreadable)? == 0 => {
                    return Ok(None);
                }
                BackupItem::End | BackupItem::Head(_) => return Err(damaged()),
            }
        }
    }

    /// Passes each piece to `take`, and the number of bytes so far to `progress`.
    pub fn each_piece<E: From<Error>>(
        mut self,
        mut take: impl FnMut(Piece) -> std::result::Result<(), E>,
        mut progress: impl FnMut(u64),
    ) -> std::result::Result<(), E> {
        let mut size = 0;
        while let Some(piece) = self.next_piece()? {
            size += piece.bytes.len() as u64;
            take(piece)?;
            progress(size);
        }
        Ok(())
    }
}

struct BundleReader<'a, R> {
    reader: &'a mut BackupReader<R>,
    rest: io::Cursor<Vec<u8>>,
}

impl<R: Read> Read for BundleReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.rest.position() == self.rest.get_ref().len() as u64 {
            match self.reader.next_item().map_err(|error| io::Error::other(error.to_string()))? {
                BackupItem::Bundle(bytes) => self.rest = io::Cursor::new(bytes.into()),
                other => {
                    self.reader.ahead = Some(other);
                    return Ok(0);
                }
            }
        }
        self.rest.read(buffer)
    }
}
