//! What a workload has printed, and when.

use minicbor::{Decode, Encode};

use crate::encoding::Bytes;

/// Bytes that were printed at one time. They may begin and end within a line.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct LogEntry {
    /// Microseconds of Unix time, by the host's clock. Within one boot, no two entries have the
    /// same time. It is 0 for entries that Donjon 0.1.0 logged.
    #[n(0)]
    pub time: u64,
    #[n(1)]
    pub bytes: Bytes,
}

#[derive(Clone, Copy, Debug, Default, Encode, Decode)]
pub struct Filter {
    /// The earliest [`LogEntry::time`].
    #[n(0)]
    pub since: u64,
    /// If set, only this many lines from the end of the log.
    #[n(1)]
    pub tail: Option<u64>,
}
