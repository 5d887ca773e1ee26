//! The messages of a backup.

use minicbor::{Decode, Encode};

#[derive(Debug, Encode, Decode)]
pub struct BackupRequest;

#[derive(Debug, Encode, Decode)]
pub struct BackupAnswer;
