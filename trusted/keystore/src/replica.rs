//! Whole keys, for the core to seal on their way from one replica to another.

use donjon_protocol::crypto::Digest;
use donjon_protocol::encoding::{Stored, encode};
use donjon_protocol::fault::Fault;
use zeroize::Zeroizing;

use crate::Keystore;
use crate::table::KeyRecord;

impl Keystore {
    /// Each label, with the hash of all that is public about its key.
    pub fn digests(&self) -> Result<Vec<(String, Digest)>, Fault> {
        let mut digests: Vec<(String, Digest)> = Vec::new();
        loop {
            let after = digests.last().map(|(label, _)| label.as_str());
            let (keys, more) = self.keys.page(None, after, &|_| true)?;
            digests.extend(keys.iter().map(|key| (key.label.clone(), Digest::of(&encode(key)))));
            if !more {
                return Ok(digests);
            }
        }
    }

    pub fn export(&self, label: &str) -> Result<Zeroizing<Vec<u8>>, Fault> {
        Ok(self.keys.record(&label.into())?.to_stored().into())
    }

    /// Takes the place of any key with the same label.
    pub fn import(&self, exported: &[u8]) -> Result<(), Fault> {
        self.keys.replace(&KeyRecord::from_stored(exported).map_err(Fault::failed)?)
    }
}
