//! A program that the owner runs beside the workload.

use minicbor::{Decode, Encode};

/// The most that one message of its input or output holds.
pub const PIECE: usize = 128 << 10;

#[derive(Clone, Debug, Encode, Decode)]
pub enum Exec {
    /// Runs a program with these arguments. With a terminal, its standard error is sent as output.
    #[n(0)]
    Program(#[n(0)] Vec<String>, #[n(1)] Option<Terminal>),
    /// Writes an archive of this path as its output.
    #[n(1)]
    CopyOut(#[n(0)] String),
    /// Reads an archive from its input, and unpacks it at the path in the first field. If that path
    /// is an existing folder, the copy goes into the folder under the name in the second field.
    #[n(2)]
    CopyIn(#[n(0)] String, #[n(1)] String),
}

#[derive(Clone, Debug, Encode, Decode)]
pub struct Terminal {
    /// For `TERM`.
    #[n(0)]
    pub kind: String,
    #[n(1)]
    pub size: WindowSize,
    /// The terminal's description, for `TERMINFO`, since the sandbox has no such database. Without
    /// it, Erlang offers no line editing.
    #[n(2)]
    pub description: Option<String>,
}

#[derive(Clone, Copy, Debug, Encode, Decode)]
pub struct WindowSize {
    #[n(0)]
    pub rows: u16,
    #[n(1)]
    pub columns: u16,
}
