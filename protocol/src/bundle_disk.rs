//! How a bundle's files reach a VM.
//!
//! Firmware hashes a boot image three times, and slowly. So the files lie beside it on a raw disk
//! or partition, and the image holds their index. That disk begins with the digest, by which init
//! finds it. Then come the contents of each file in the index's order.

use minicbor::{Decode, Encode};

use crate::crypto::Digest;

/// The index's name in the initrd.
pub const INDEX_FILE: &str = "bundle-index";

#[derive(Debug, Encode, Decode)]
pub struct BundleIndex {
    /// The path and size of each file.
    #[n(0)]
    pub files: Vec<(String, u64)>,
    /// Of all their contents, one after another.
    #[n(1)]
    pub digest: Digest,
}
