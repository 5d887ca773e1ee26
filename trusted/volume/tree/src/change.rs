//! What the journal `data` holds. Each record is a list of [`Change`]s.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use minicbor::bytes::ByteVec as Bytes;
use minicbor::{Decode, Encode};

use crate::Number;

/// An image that watches the C library knows only paths, which are absolute. A file system knows
/// its nodes, and writes [`Change::Edit`]. A journal may hold both in any order.
#[derive(Clone, Debug, Encode, Decode)]
pub enum Change {
    /// Makes the file if need be, and sets its length.
    #[n(0)]
    Resize(#[n(0)] PathBuf, #[n(1)] u64),
    #[n(1)]
    Write(#[n(0)] PathBuf, #[n(1)] u64, #[n(2)] Bytes),
    #[n(2)]
    Directory(#[n(0)] PathBuf),
    #[n(3)]
    Rename(#[n(0)] PathBuf, #[n(1)] PathBuf),
    #[n(4)]
    Remove(#[n(0)] PathBuf),
    #[n(5)]
    Mode(#[n(0)] PathBuf, #[n(1)] u32),
    #[n(6)]
    Edit(#[n(0)] Time, #[n(1)] Edit),
}

impl Change {
    /// No less than it takes in a record.
    pub fn size(&self) -> usize {
        let size = |path: &Path| path.as_os_str().len() + 32;
        match self {
            Self::Write(path, _, bytes) => size(path) + bytes.len(),
            Self::Rename(from, to) => size(from) + size(to),
            Self::Resize(path, _) | Self::Mode(path, _) => size(path),
            Self::Directory(path) | Self::Remove(path) => size(path),
            Self::Edit(_, edit) => size_of::<Self>() + edit.variable_size(),
        }
    }
}

#[derive(Clone, Debug, Encode, Decode)]
pub enum Edit {
    /// Makes a node with this mode. It has no name until a `Link`.
    #[n(0)]
    Create(#[n(0)] Number, #[n(1)] Kind, #[n(2)] u16),
    /// Gives up a node that has never had a name.
    #[n(1)]
    Discard(#[n(0)] Number),
    #[n(2)]
    Link(#[n(0)] Number, #[n(1)] Place),
    #[n(3)]
    Unlink(#[n(0)] Place),
    #[n(4)]
    Rename(#[n(0)] Place, #[n(1)] Place),
    #[n(5)]
    Exchange(#[n(0)] Place, #[n(1)] Place),
    #[n(6)]
    Write(#[n(0)] Number, #[n(1)] u64, #[n(2)] Bytes),
    #[n(7)]
    Resize(#[n(0)] Number, #[n(1)] u64),
    /// Reserves space from one offset up to another. The file's length stays.
    #[n(8)]
    Allocate(#[n(0)] Number, #[n(1)] u64, #[n(2)] u64),
    /// Makes a hole from one offset up to another. The file's length stays.
    #[n(9)]
    Punch(#[n(0)] Number, #[n(1)] u64, #[n(2)] u64),
    #[n(10)]
    Attributes {
        #[n(0)]
        node: Number,
        #[n(1)]
        mode: Option<u16>,
        #[n(2)]
        accessed: Option<Time>,
        #[n(3)]
        modified: Option<Time>,
    },
}

impl Edit {
    /// The node whose contents or attributes it changes, if it changes nothing else.
    pub fn subject(&self) -> Option<Number> {
        match *self {
            Self::Write(node, ..)
            | Self::Resize(node, _)
            | Self::Allocate(node, ..)
            | Self::Punch(node, ..)
            | Self::Attributes { node, .. } => Some(node),
            _ => None,
        }
    }

    fn variable_size(&self) -> usize {
        match self {
            Self::Create(_, Kind::Symlink(bytes), _) | Self::Write(_, _, bytes) => bytes.len(),
            Self::Link(_, place) | Self::Unlink(place) => place.name.len(),
            Self::Rename(from, to) | Self::Exchange(from, to) => from.name.len() + to.name.len(),
            _ => 0,
        }
    }
}

#[derive(Clone, Debug, Encode, Decode)]
pub enum Kind {
    #[n(0)]
    File,
    #[n(1)]
    Directory,
    #[n(2)]
    Symlink(#[n(0)] Bytes),
    #[n(3)]
    Fifo,
    #[n(4)]
    Socket,
}

/// A name in a directory.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Place {
    #[n(0)]
    pub directory: Number,
    #[n(1)]
    pub name: Bytes,
}

impl Place {
    pub fn new(directory: Number, name: &[u8]) -> Self {
        Self { directory, name: name.to_vec().into() }
    }
}

/// Seconds since 1970, and nanoseconds after that second.
#[derive(Clone, Copy, Debug, PartialEq, Encode, Decode)]
pub struct Time(#[n(0)] pub i64, #[n(1)] pub u32);

const SECOND: i128 = 1_000_000_000;

impl Time {
    pub fn now() -> Self {
        SystemTime::now().into()
    }
}

impl From<SystemTime> for Time {
    fn from(time: SystemTime) -> Self {
        let nanoseconds = match time.duration_since(UNIX_EPOCH) {
            Ok(after) => after.as_nanos() as i128,
            Err(before) => -(before.duration().as_nanos() as i128),
        };
        Self(nanoseconds.div_euclid(SECOND) as i64, nanoseconds.rem_euclid(SECOND) as u32)
    }
}

impl From<Time> for SystemTime {
    fn from(Time(seconds, nanoseconds): Time) -> Self {
        let distance = Duration::from_secs(seconds.unsigned_abs());
        let second = if seconds < 0 { UNIX_EPOCH - distance } else { UNIX_EPOCH + distance };
        second.checked_add(Duration::from_nanos(nanoseconds.into())).unwrap_or(second)
    }
}
