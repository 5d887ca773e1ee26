//! The keys of the index. Integers are big-endian, so that all keys of one file lie together, in
//! order.
//!
//! ```text
//! view u32 | inode u64 | kind u8 | a name, an integer or nothing
//! ```

use std::ops::{Deref, Range};

use crate::{InodeNumber, View};

const VIEW: usize = 4;
pub const PREFIX: usize = VIEW + 8 + 1;

/// What a key holds. No value is empty, since in a snapshot an empty value stands for an absent
/// key.
#[derive(Clone, Copy)]
pub enum KeyKind {
    /// An `Inode`.
    Inode = 0,
    /// By name: the inode and the position of a directory's entry.
    Name = 1,
    /// By position: the inode, kind and name of a directory's entry.
    Position = 2,
    /// By index: a pointer, or one zero for a block that is only reserved.
    Block = 3,
    /// What a symbolic link points to.
    Target = 4,
    /// Of inode 0, by number: an inode that has no name, or has blocks past its end.
    Orphan = 5,
    /// Of inode 0, by id: a `Snapshot`.
    Snapshot = 6,
    /// Of inode 0, by kind: the last number that was given to an inode or a snapshot.
    Counter = 7,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct IndexKey(Vec<u8>);

impl IndexKey {
    pub fn new(number: InodeNumber, kind: KeyKind, rest: &[u8]) -> Self {
        Self([&[0; VIEW], &number.to_be_bytes()[..], &[kind as u8], rest].concat())
    }

    pub fn numbered(number: InodeNumber, kind: KeyKind, index: u64) -> Self {
        Self::new(number, kind, &index.to_be_bytes())
    }

    pub fn range(number: InodeNumber, kind: KeyKind, indexes: Range<u64>) -> Range<Self> {
        Self::numbered(number, kind, indexes.start)..Self::numbered(number, kind, indexes.end)
    }

    /// All keys of one view.
    pub fn all_in(view: View) -> Range<Self> {
        Self(view.0.to_be_bytes().into())..Self([&view.0.to_be_bytes()[..], &[0xff; 9]].concat())
    }

    /// The same key in another view.
    pub fn moved(key: &[u8], view: View) -> Self {
        Self([&view.0.to_be_bytes(), &key[VIEW..]].concat())
    }

    /// The least key that is greater.
    pub fn successor(mut self) -> Self {
        self.0.push(0);
        self
    }
}

impl Deref for IndexKey {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

pub fn is_live(key: &[u8]) -> bool {
    key.starts_with(&[0; VIEW])
}

pub fn is_of(key: &[u8], kind: KeyKind) -> bool {
    key.get(PREFIX - 1) == Some(&(kind as u8))
}

pub fn number_of(key: &[u8]) -> InodeNumber {
    integer(key.get(VIEW..).unwrap_or_default())
}

pub fn rest_of(key: &[u8]) -> &[u8] {
    key.get(PREFIX..).unwrap_or_default()
}

pub fn index_of(key: &[u8]) -> u64 {
    integer(rest_of(key))
}

/// The integer with which these bytes begin.
pub fn integer(bytes: &[u8]) -> u64 {
    bytes.first_chunk().map_or(0, |it| u64::from_be_bytes(*it))
}
