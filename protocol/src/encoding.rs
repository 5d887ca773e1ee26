//! CBOR, length-prefixed frames, and the envelope of stored formats.

use minicbor::data::Type;
use minicbor::{Decode, Encode};

/// A type with one CBOR form that borrows nothing from its input.
pub trait Cbor: Encode<()> + for<'b> Decode<'b, ()> {}
impl<T: Encode<()> + for<'b> Decode<'b, ()>> Cbor for T {}

/// A byte string, where `Vec<u8>` would be a list of numbers.
pub type Bytes = minicbor::bytes::ByteVec;

#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    #[error("malformed data: {0}")]
    Malformed(minicbor::decode::Error),
    #[error("malformed data: stray bytes follow it")]
    Trailing,
    #[error("a message of {size} bytes is over the limit of {limit}")]
    TooLarge { size: usize, limit: usize },
    #[error("this is not a Donjon {0}")]
    OtherFormat(&'static str),
    #[error("this {format} has format version {version}; a newer Donjon is needed to read it")]
    Newer { format: &'static str, version: u32 },
}

pub fn encode(value: &impl Encode<()>) -> Vec<u8> {
    minicbor::to_vec(value).expect("a vector takes any write")
}

pub fn decode<T: Cbor>(bytes: &[u8]) -> Result<T, DecodeError> {
    let mut decoder = minicbor::Decoder::new(bytes);
    let value = decoder.decode().map_err(DecodeError::Malformed)?;
    if decoder.position() != bytes.len() {
        return Err(DecodeError::Trailing);
    }
    Ok(value)
}

/// A format that outlives a release, saved as `[name, version, body]`.
pub trait Stored: Cbor {
    const FORMAT: &'static str;
    const VERSION: u32 = 1;
    /// The oldest version whose body has the same form as that of the current version.
    const SAME_SINCE: u32 = Self::VERSION;

    fn to_stored(&self) -> Vec<u8> {
        encode(&(Self::FORMAT, Self::VERSION, self))
    }

    fn from_stored(bytes: &[u8]) -> Result<Self, DecodeError> {
        let mut decoder = minicbor::Decoder::new(bytes);
        if decoder.array().ok() != Some(Some(3)) || decoder.str().ok() != Some(Self::FORMAT) {
            return Err(DecodeError::OtherFormat(Self::FORMAT));
        }
        match decoder.u32().map_err(DecodeError::Malformed)? {
            version if (Self::SAME_SINCE..=Self::VERSION).contains(&version) => {
                decode(&bytes[decoder.position()..])
            }
            version => Err(DecodeError::Newer { format: Self::FORMAT, version }),
        }
    }
}

pub const FRAME_HEADER: usize = 4;

/// The length of a message in four big-endian bytes, followed by the message.
pub fn frame(message: &impl Encode<()>) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(128);
    bytes.extend([0; FRAME_HEADER]);
    minicbor::encode(message, &mut bytes).expect("a vector takes any write");
    let length = u32::try_from(bytes.len() - FRAME_HEADER).unwrap_or(u32::MAX);
    bytes[..FRAME_HEADER].copy_from_slice(&length.to_be_bytes());
    bytes
}

/// The same bytes as [`frame`], a piece at a time. A large message is then never copied whole, and
/// its start can be on its way while the rest is encrypted.
pub fn frame_in_pieces<E>(
    message: &impl Encode<()>,
    mut sink: impl FnMut(&[u8]) -> Result<(), E>,
) -> Result<(), E> {
    /// A whole number of TLS records.
    const PIECE: usize = 32 << 10;
    let (mut piece, mut length) = (Vec::with_capacity(256), 0);
    piece.extend([0; FRAME_HEADER]);
    each_write(message, |bytes| {
        length += bytes.len();
        if FRAME_HEADER + length <= PIECE {
            piece.extend_from_slice(bytes);
        }
    });
    piece[..FRAME_HEADER].copy_from_slice(&u32::try_from(length).unwrap_or(u32::MAX).to_be_bytes());
    if FRAME_HEADER + length <= PIECE {
        return sink(&piece);
    }
    // The message does not fit one piece. Its length is known at this point, so it is encoded a
    // second time and sent as it goes.
    piece.truncate(FRAME_HEADER);
    let mut outcome = Ok(());
    each_write(message, |mut bytes| {
        while outcome.is_ok() && piece.len() + bytes.len() > PIECE {
            let (head, rest) = bytes.split_at(PIECE - piece.len());
            outcome = if piece.is_empty() {
                sink(head)
            } else {
                piece.extend_from_slice(head);
                sink(piece.drain(..).as_slice())
            };
            bytes = rest;
        }
        if outcome.is_ok() {
            piece.extend_from_slice(bytes);
        }
    });
    outcome.and_then(|()| sink(&piece))
}

/// Passes the encoding of `message` to `visit` piece by piece, and keeps none of it.
pub fn each_write(message: &impl Encode<()>, visit: impl FnMut(&[u8])) {
    struct Visitor<F>(F);
    impl<F: FnMut(&[u8])> minicbor::encode::Write for Visitor<F> {
        type Error = std::convert::Infallible;

        fn write_all(&mut self, bytes: &[u8]) -> Result<(), Self::Error> {
            self.0(bytes);
            Ok(())
        }
    }
    minicbor::encode(message, Visitor(visit)).expect("the visitor takes any write");
}

/// Cuts a byte stream into messages. It allocates only for bytes that have arrived, whatever length
/// a header claims.
pub struct Deframer {
    buffer: Vec<u8>,
    start: usize,
    limit: usize,
}

impl Deframer {
    pub fn new(limit: usize) -> Self {
        Self { buffer: Vec::new(), start: 0, limit }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.buffer.drain(..std::mem::take(&mut self.start));
        self.buffer.extend_from_slice(bytes);
    }

    /// The size of the next message, as soon as its header has come.
    pub fn next_size(&self) -> Result<Option<usize>, DecodeError> {
        let header = self.buffer[self.start..].first_chunk();
        header.map(|header| frame_size(*header, self.limit)).transpose()
    }

    /// How many items the next message holds, once all of it has come. Nothing is allocated.
    pub fn next_items(&self) -> Result<Option<usize>, DecodeError> {
        self.next_body()?.map(count_items).transpose().map_err(DecodeError::Malformed)
    }

    fn next_body(&self) -> Result<Option<&[u8]>, DecodeError> {
        Ok(self.next_size()?.and_then(|size| self.buffer[self.start + FRAME_HEADER..].get(..size)))
    }

    pub fn pop<T: Cbor>(&mut self) -> Result<Option<T>, DecodeError> {
        let Some(body) = self.next_body()? else { return Ok(None) };
        let (message, size) = (decode(body)?, body.len());
        self.start += FRAME_HEADER + size;
        if size > 4 << 20 {
            self.buffer = self.buffer.split_off(std::mem::take(&mut self.start));
        }
        Ok(Some(message))
    }
}

fn count_items(bytes: &[u8]) -> Result<usize, minicbor::decode::Error> {
    let (mut decoder, mut items) = (minicbor::Decoder::new(bytes), 0);
    while decoder.position() < bytes.len() {
        let kind = decoder.datatype()?;
        match kind {
            Type::Array | Type::ArrayIndef => _ = decoder.array()?,
            Type::Map | Type::MapIndef => _ = decoder.map()?,
            Type::Tag => _ = decoder.tag()?,
            _ => decoder.skip()?,
        }
        items += usize::from(kind != Type::Tag);
    }
    Ok(items)
}

fn frame_size(header: [u8; FRAME_HEADER], limit: usize) -> Result<usize, DecodeError> {
    match u32::from_be_bytes(header) as usize {
        size if size > limit => Err(DecodeError::TooLarge { size, limit }),
        size => Ok(size),
    }
}

/// Reads one frame from `source` and not a byte more, so that another reader can take the stream
/// over afterwards.
pub fn read_frame<T: Cbor>(mut source: impl std::io::Read, limit: usize) -> std::io::Result<T> {
    let invalid = |error| std::io::Error::new(std::io::ErrorKind::InvalidData, error);
    let mut header = [0; FRAME_HEADER];
    source.read_exact(&mut header)?;
    let mut body = vec![0; frame_size(header, limit).map_err(invalid)?];
    source.read_exact(&mut body)?;
    decode(&body).map_err(invalid)
}
