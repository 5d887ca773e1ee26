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
#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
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
    /// The salt of the store's key. An image of 0.1.0 gives none.
    #[n(4)]
    pub salt: Option<Nonce>,
}

impl Stored for Mark {
    const FORMAT: &'static str = "state mark";
}

impl Mark {
    /// Whether this mark is from the same boot as `earlier`, and covers all that had been written
    /// by then.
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
/// The owner derives the key, and so needs no wrapped copy of it. A copy that was encrypted to the
/// owner's public key would be unsafe: the host can encrypt to that key too, and so could make up a
/// store under a key of its own choice.
#[derive(Clone, Debug, Encode, Decode)]
pub struct StoreKey {
    #[n(0)]
    pub salt: Nonce,
    #[n(1)]
    pub key: Secret,
}

impl StoreKey {
    pub fn derive(owner: &Secret, name: &Name, salt: Nonce) -> Self {
        // Donjon 0.1.0 derives under the first label for any salt and any kind of evidence, so a
        // salt that names its protection needs another label.
        let label = match Protection::of(&salt) {
            Some(_) => "donjon store key 2",
            None => "donjon store key 1",
        };
        Self { salt, key: owner.derive(label, &(name, salt)) }
    }
}

/// The kind of evidence that a store key was made for, from the weakest to the strongest.
///
/// It is recorded in the salt, because every image keeps the salt and shows it to the owner. A host
/// gains nothing by changing the salt, since another salt gives another key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
#[cbor(index_only)]
pub enum Protection {
    /// This includes hardware in debug mode, whose memory the host can read just as well.
    #[n(1)]
    Simulated = 1,
    #[n(2)]
    TestRoot = 2,
    #[n(3)]
    Hardware = 3,
}

const SALT_PREFIX: &[u8] = b"donjn";

impl Protection {
    pub fn random_salt(self) -> Nonce {
        let mut salt = Nonce::random();
        salt.0[..SALT_PREFIX.len()].copy_from_slice(SALT_PREFIX);
        salt.0[SALT_PREFIX.len()] = self as u8;
        salt
    }

    /// `None` for a salt of 0.1.0, all of which is random.
    pub fn of(salt: &Nonce) -> Option<Self> {
        let number = *salt.0.strip_prefix(SALT_PREFIX)?.first()?;
        [Self::Simulated, Self::TestRoot, Self::Hardware].into_iter().find(|it| *it as u8 == number)
    }
}
