//! A program that the owner runs beside the workload.

use minicbor::{Decode, Encode};

/// The most that one message of its input or output holds.
pub const PIECE: usize = 128 << 10;

#[derive(Clone, Debug, Encode, Decode)]
pub enum Exec {
    /// A program and its arguments. With a terminal, its errors come as output.
    #[n(0)]
    Program(#[n(0)] Vec<String>, #[n(1)] Option<Terminal>),
    /// Its output is an archive of this path.
    #[n(1)]
    CopyOut(#[n(0)] String),
    /// Its input is an archive, for this path. In a folder that is there, it gets the second name.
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
    /// For `TERMINFO`, since the sandbox has no such database. Erlang edits no line without it.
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
