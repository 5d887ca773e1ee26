//! What the owner knows of an enclave's sealed state.

use std::collections::BTreeMap;

use minicbor::{Decode, Encode};

use crate::crypto::{Nonce, Secret};
use crate::encoding::Stored;
use crate::identity::Name;

/// A point in the history of a sealed store. The owner keeps the newest one seen.
///
/// Counts alone would not do: a host could restore an old copy and let it run until they had
/// caught up. So each boot has a random name, and the store remembers how each boot ended.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Mark {
    #[n(0)]
    pub store: Nonce,
    #[n(1)]
    pub boot: Nonce,
    /// How often the store's root has been written.
    #[n(2)]
    pub version: u64,
    /// The number of records in each journal.
    #[n(3)]
    pub records: BTreeMap<String, u64>,
}

impl Stored for Mark {
    const FORMAT: &'static str = "state mark";
}

impl Mark {
    /// Whether all that was written by `earlier`, in the same boot, is still there.
    pub fn includes(&self, earlier: &Self) -> bool {
        let has_all_records =
            || earlier.records.iter().all(|(name, count)| self.records.get(name) >= Some(count));
        (self.store, self.boot) == (earlier.store, earlier.boot)
            && (self.version > earlier.version
                || self.version == earlier.version && has_all_records())
    }
}

/// A store's key, with the public salt from which its owner can derive it again.
///
/// Deriving it is the owner's wrap. Encrypting to the owner's public key would let the host, who
/// can do that too, make up a store under a key of its own choice.
#[derive(Clone, Debug, Encode, Decode)]
pub struct StoreKey {
    #[n(0)]
    pub salt: Nonce,
    #[n(1)]
    pub key: Secret,
}

impl StoreKey {
    pub fn derive(owner: &Secret, name: &Name, salt: Nonce) -> Self {
        Self { salt, key: owner.derive("donjon store key 1", &(name, salt)) }
    }
}
