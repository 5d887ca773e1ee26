//! The encryption of one segment, which is a sequence of objects:
//!
//! ```text
//! sealed(inode u64 | block u64 | length u16) | tag | sealed(body) | tag
//! ```
//!
//! The nonce of each part is its offset. No nonce repeats under a key: the key is random, only the
//! boot that chose it encrypts with it, and that boot only appends.

use aws_lc_rs::aead::{self, AES_256_GCM, Aad, LessSafeKey, UnboundKey};
use donjon_protocol::crypto::{Nonce, Secret};

use crate::{Error, InodeNumber, unusable};

pub const SEGMENT_PREFIX: &str = "volume-";
const TAG: usize = 16;
const LABEL: usize = 8 + 8 + 2 + TAG;
/// What an object takes beside its body.
pub const OVERHEAD: usize = LABEL + TAG;

/// A block's inode and its index in that file, by which the cleaner finds the pointer to the block.
/// For a node, both are zero.
#[derive(Clone, Copy, Default)]
pub struct BlockId(pub InodeNumber, pub u64);

pub struct SegmentCipher {
    pub id: Nonce,
    pub key: Secret,
    /// Identifies the store key under which the segment was made. Whoever had that store key knows
    /// `key`.
    pub epoch: Nonce,
    pub file: String,
    aead: LessSafeKey,
}

impl SegmentCipher {
    pub fn new(id: Nonce, key: Secret, epoch: Nonce) -> Self {
        let aead = UnboundKey::new(&AES_256_GCM, &key.0).expect("the key has 32 bytes");
        Self { id, key, epoch, file: format!("{SEGMENT_PREFIX}{id}"), aead: LessSafeKey::new(aead) }
    }

    /// Appends to `tail` the object that begins at `offset` in the segment.
    pub fn seal(&self, offset: u64, block_id: BlockId, body: &[u8], tail: &mut Vec<u8>) {
        let length = u16::try_from(body.len()).expect("nodes and blocks are small").to_le_bytes();
        self.seal_part(
            offset,
            &[&block_id.0.to_le_bytes(), &block_id.1.to_le_bytes(), &length],
            tail,
        );
        self.seal_part(offset + LABEL as u64, &[body], tail);
    }

    fn seal_part(&self, offset: u64, pieces: &[&[u8]], tail: &mut Vec<u8>) {
        let start = tail.len();
        pieces.iter().for_each(|piece| tail.extend_from_slice(piece));
        let plain = &mut tail[start..];
        let tag = self.aead.seal_in_place_separate_tag(nonce(offset), Aad::empty(), plain);
        tail.extend_from_slice(tag.expect("the part is far below GCM's limit").as_ref());
    }

    /// The block id and the whole size of the object with which `bytes` begin.
    pub fn open_label(&self, offset: u64, bytes: &[u8]) -> Option<(BlockId, usize)> {
        let mut label = *bytes.first_chunk::<LABEL>()?;
        let label = self.aead.open_in_place(nonce(offset), Aad::empty(), &mut label).ok()?;
        let (number, rest) = label.split_first_chunk()?;
        let (index, length) = rest.split_first_chunk()?;
        let block_id = BlockId(u64::from_le_bytes(*number), u64::from_le_bytes(*index));
        Some((block_id, usize::from(u16::from_le_bytes(*length.first_chunk()?)) + OVERHEAD))
    }

    pub fn open_body<'a>(&self, offset: u64, object: &'a mut [u8]) -> Option<&'a [u8]> {
        let (nonce, body) = (nonce(offset + LABEL as u64), object.get_mut(LABEL..)?);
        self.aead.open_in_place(nonce, Aad::empty(), body).ok().map(|body| &*body)
    }

    pub fn damaged(&self, offset: u64) -> Error {
        unusable(&self.file, &format!("is damaged after byte {offset}"))
    }
}

fn nonce(offset: u64) -> aead::Nonce {
    let mut nonce = [0; aead::NONCE_LEN];
    nonce[..8].copy_from_slice(&offset.to_le_bytes());
    aead::Nonce::assume_unique_for_key(nonce)
}
