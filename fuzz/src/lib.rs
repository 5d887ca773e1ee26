//! What must hold of each parser, whatever it is given. `make fuzz` looks for inputs that break it.
//!
//! Each module is one target. Its `check` panics where a parser is wrong, and gives `None` for an
//! input that is merely refused. Its `seeds` are inputs that get past every signature and checksum.

pub mod archives;
pub mod dns;
pub mod documents;
pub mod elf;
pub mod erlang;
pub mod folder;
pub mod folder_records;
pub mod guest;
pub mod images;
mod input;
pub mod keys;
#[cfg(feature = "lua")]
mod lua;
pub mod messages;
#[path = "../../protocol/tests/support/order.rs"]
mod order;
pub mod quotes;
pub mod ring;
mod samples;
pub mod sealed_folder;
pub mod store;
pub mod texts;
pub mod values;
pub mod vm_boot;

use std::fmt::Display;

use tempfile::TempDir;

// It has the name under which the lua image's files import it.
#[cfg(feature = "lua")]
use self::lua as vm;

pub struct Target {
    pub name: &'static str,
    pub check: fn(&[u8]) -> Option<()>,
    pub seeds: fn() -> Vec<Vec<u8>>,
}

macro_rules! targets {
    ($($name:ident),*) => {
        &[$(Target { name: stringify!($name), check: $name::check, seeds: $name::seeds }),*]
    };
}

pub const TARGETS: &[Target] = targets![
    archives,
    dns,
    documents,
    elf,
    erlang,
    folder,
    folder_records,
    guest,
    images,
    keys,
    messages,
    quotes,
    ring,
    store,
    texts,
    values,
    sealed_folder,
    vm_boot
];

/// Like [`Result::ok`], but first checks that the error has no control characters for a terminal.
#[track_caller]
fn accepted<T>(result: Result<T, impl Display>) -> Option<T> {
    if let Err(error) = &result {
        let message = error.to_string();
        assert!(!message.contains(|c: char| c.is_control() && c != '\n'), "{message:?}");
    }
    result.ok()
}

/// In memory, where a sync costs nothing.
fn scratch_folder() -> TempDir {
    tempfile::tempdir_in("/dev/shm").unwrap()
}
