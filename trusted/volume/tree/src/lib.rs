//! The data folder as a tree in memory, and the changes that its journal holds. No I/O.
//!
//! A [`Tree`] changes only by an [`Edit`], and the journal holds those same edits. So a replay runs
//! the code that accepted them, and whatever was accepted can be replayed.

#![forbid(unsafe_code)]

mod change;
mod contents;
mod entries;
mod node;
mod paths;
mod snapshot;
mod tree;

pub use change::{Change, Edit, Kind, Place, Time};
pub use contents::{Contents, PAGE};
pub use entries::Entries;
pub use node::{Body, Directory, Node};
pub use tree::Tree;

/// Where the workload finds the folder.
pub const PATH: &str = "/data";

/// An inode number.
pub type Number = u64;
pub const ROOT: Number = 1;
/// The journal's nodes have numbers below this one.
pub const FIRST_TRANSIENT: Number = 1 << 48;

pub const MAX_NAME: usize = 255;

/// Fails as the system call would.
pub type Result<T> = rustix::io::Result<T>;
