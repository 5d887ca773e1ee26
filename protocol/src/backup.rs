//! The messages of a backup. The files in them are sealed, so any host may see those.

use minicbor::{Decode, Encode};

use crate::control::MAX_CONTROL_MESSAGE;
use crate::encoding::Bytes;
use crate::fault::Fault;
use crate::grant::Grant;
use crate::state::Mark;

/// The largest size of an encoded [`Piece`]. The store's root makes the largest piece.
pub const MAX_PIECE: usize = MAX_CONTROL_MESSAGE;

/// Answered by `Begin`, the pieces, any `Damaged`, and then `Done`.
#[derive(Debug, Encode, Decode)]
pub struct BackupRequest;

#[derive(Debug, Encode, Decode)]
pub enum BackupAnswer {
    #[n(0)]
    Begin(#[n(0)] Box<Summary>),
    #[n(1)]
    Piece(#[n(0)] Piece),
    /// A part of the data folder was copied as the host gave it, though it is not authentic.
    #[n(2)]
    Damaged(#[n(0)] Fault),
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Summary {
    /// The backup's point in the store's history. Only state that was restored from this backup
    /// includes this mark.
    #[n(0)]
    pub mark: Mark,
    #[n(1)]
    pub grants: Vec<Grant>,
    /// The size of all the files together, in bytes.
    #[n(2)]
    pub size: u64,
    /// Set if the newest changes could not be sealed, and so are not in the backup. No sync has
    /// acknowledged those changes.
    #[n(3)]
    pub unsealed: Option<Fault>,
}

/// The next bytes of a sealed file. A file's pieces follow one another.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Piece {
    #[n(0)]
    pub file: String,
    #[n(1)]
    pub bytes: Bytes,
}
