//! One encrypted entry for each enclave. Its name in storage does not show whose it is.

use aws_lc_rs::aead::{self, AES_256_GCM, Aad, LessSafeKey, UnboundKey};
use donjon_protocol::coordinator::Enrolment;
use donjon_protocol::crypto::{Digest, Nonce, PublicKey, Secret};
use donjon_protocol::encoding::Stored;
use donjon_protocol::fault::Fault;
use donjon_protocol::identity::Name;
use minicbor::{Decode, Encode};
use zeroize::Zeroizing;

use crate::standing::Standing;
use crate::storage::{Storage, Versioned};

/// How often a change is tried again after another has come in between.
const MOST_TRIES: usize = 20;

#[derive(Clone, Default, Encode, Decode)]
pub struct EnclaveEntry {
    /// `None` before the owner has enrolled the enclave, and after it was withdrawn.
    #[n(0)]
    pub enrolment: Option<Enrolment>,
    #[n(1)]
    pub standing: Standing,
    /// The boot that the owner has last attested. To claim the state that the owner opens there, it needs
    /// no evidence, so the owner can unlock while the vendor's service is down.
    #[n(2)]
    pub attested_by_owner: Option<PublicKey>,
}

impl Stored for EnclaveEntry {
    const FORMAT: &'static str = "coordinator entry";
}

pub struct Registry {
    pub storage: Box<dyn Storage>,
    pub key: Secret,
}

/// One connection's way to an entry.
pub struct EntryHandle {
    id: String,
    /// The entry as this connection last saw it. It saves a read before each write.
    last: Option<(u64, EnclaveEntry)>,
}

impl Registry {
    pub fn handle(&self, owner: &PublicKey, name: &Name) -> EntryHandle {
        let id = Digest(self.key.derive("donjon coordinator entry name 1", &(owner, name)).0);
        EntryHandle { id: id.to_string(), last: None }
    }

    /// Applies `decide` to the newest entry, and returns once what that has changed is stored. It may
    /// be called several times.
    pub fn update<T>(
        &self,
        handle: &mut EntryHandle,
        mut decide: impl FnMut(&mut EnclaveEntry) -> T,
    ) -> Result<T, Fault> {
        for _ in 0..MOST_TRIES {
            let is_fresh = handle.last.is_none();
            let (version, mut entry) =
                handle.last.take().map_or_else(|| self.read(&handle.id), Ok)?;
            let before = Zeroizing::new(entry.to_stored());
            let outcome = decide(&mut entry);
            let after = Zeroizing::new(entry.to_stored());
            // An answer that changes nothing must still rest on the newest entry.
            let stored = match after == before {
                true => is_fresh.then_some(version),
                false => self.storage.swap(&handle.id, version, &self.seal(&handle.id, &after))?,
            };
            if let Some(version) = stored {
                handle.last = Some((version, entry));
                return Ok(outcome);
            }
        }
        Err(Fault::host("the enclave's entry keeps changing"))
    }

    /// It works on an entry that cannot be read, too.
    pub fn erase(&self, handle: &mut EntryHandle) -> Result<(), Fault> {
        handle.last = None;
        self.storage.erase(&handle.id)
    }

    fn read(&self, id: &str) -> Result<(u64, EnclaveEntry), Fault> {
        let Versioned { version, bytes } = self.storage.get(id)?;
        if bytes.is_empty() {
            return Ok((version, EnclaveEntry::default()));
        }
        let mut bytes = Zeroizing::new(bytes);
        let plain = bytes.split_first_chunk_mut().and_then(|(salt, sealed)| {
            self.cipher(id, Nonce(*salt)).open_in_place(only_nonce(), Aad::empty(), sealed).ok()
        });
        let damaged =
            || Fault::host(format!("the entry {id} is damaged; remove it, and unlock its enclave"));
        Ok((version, EnclaveEntry::from_stored(plain.ok_or_else(damaged)?).map_err(Fault::host)?))
    }

    fn seal(&self, id: &str, plain: &[u8]) -> Vec<u8> {
        let salt = Nonce::random();
        let mut bytes = [&salt.0, plain].concat();
        let sealed = &mut bytes[salt.0.len()..];
        let tag =
            self.cipher(id, salt).seal_in_place_separate_tag(only_nonce(), Aad::empty(), sealed);
        bytes.extend(tag.expect("an entry is far below GCM's limit").as_ref());
        bytes
    }

    /// Each write has a key of its own. Under one key, a busy enclave would use up GCM's random nonces.
    fn cipher(&self, id: &str, salt: Nonce) -> LessSafeKey {
        let key = self.key.derive("donjon coordinator entry 1", &(id, salt));
        LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &key.0).expect("the key has 32 bytes"))
    }
}

fn only_nonce() -> aead::Nonce {
    aead::Nonce::assume_unique_for_key(Default::default())
}
