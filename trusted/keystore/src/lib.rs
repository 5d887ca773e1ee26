//! Private keys inside an enclave, for the keys and tls images.
//!
//! The core has checked a request against the caller's grants before it comes here.

mod heap;
mod key;
mod lc;
mod rejection;
mod replica;
mod table;
mod wiping;

use std::sync::Arc;

use donjon_core::{Core, KeyUser};
use donjon_protocol::encoding::Bytes;
use donjon_protocol::fault::Fault;
use donjon_protocol::keys::{
    Hash, KeyAnswer, KeyInfo, KeyRef, KeyRequest, MAX_CHAIN, MAX_ID, MAX_MECHANISMS, NewKey,
    Origin, Padding, Public, check_label,
};
use donjon_protocol::text::{Escaped, Size};

pub use heap::lock_heap;
pub use key::PrivateKey;
use table::{KeyRecord, KeyTable};
pub use wiping::WipingHeap;

pub struct Keystore {
    core: &'static Core,
    keys: KeyTable,
}

impl Keystore {
    /// Open it once, when the sealed store is open.
    pub fn open(core: &'static Core) -> Result<Self, Fault> {
        let keys = KeyTable::open(core.state.store()?, core.identity.limits.memory)?;
        let locked = heap::locked_bytes();
        if core.host.needs_locked_memory() && keys.used() >= locked {
            core.logs.remark(&format!(
                "only {} of memory is locked, so keys can be swapped out; encrypt the host's swap \
                 or turn it off",
                Size(locked)
            ));
        }
        Ok(Self { core, keys })
    }

    /// A key stays usable after it has been deleted, for as long as it is held.
    pub fn key(&self, label: &str) -> Result<Arc<PrivateKey>, Fault> {
        Ok(self.keys.parsed(&label.into())?.key)
    }

    pub fn describe(&self, label: &str) -> Result<KeyInfo, Fault> {
        Ok(self.keys.record(&label.into())?.info)
    }

    /// No lock is held while a key is used or generated.
    pub fn serve(&self, request: KeyRequest, user: &KeyUser) -> Result<KeyAnswer, Fault> {
        let visible = user.sees;
        let use_key =
            |key: &KeyRef| self.keys.parsed(key).and_then(|it| (user.record_use)().map(|()| it));
        let described = |info| KeyAnswer::Key(Some(Box::new(info)));
        if let KeyRequest::Certify(key, _) | KeyRequest::Delete(key) = &request {
            self.keys.record(key).and_then(|_| (user.record_use)())?;
        }
        Ok(match request {
            KeyRequest::Sign { key, scheme, input } => {
                KeyAnswer::Signature(use_key(&key)?.key.sign(scheme, &input)?.into())
            }
            KeyRequest::Decrypt { key, padding, ciphertext } => {
                let parsed = use_key(&key)?;
                if padding == Padding::Pkcs1 && !parsed.pkcs1_decrypt {
                    return Err(Fault::refused(format!(
                        "the key `{}` decrypts only OAEP; PKCS#1 v1.5 is for keys that were \
                         generated or imported with --allow-pkcs1-decrypt",
                        Escaped(&key.label)
                    )));
                }
                KeyAnswer::Plaintext(parsed.key.decrypt(&padding, &ciphertext)?)
            }
            KeyRequest::Describe(label) if !visible(&label) => KeyAnswer::Key(None),
            KeyRequest::Describe(label) => {
                KeyAnswer::Key(self.keys.find(&label)?.map(|record| record.info.into()))
            }
            KeyRequest::List { id, after } => {
                let id = id.as_ref().map(|id| id.as_slice());
                let (keys, more) = self.keys.page(id, after.as_deref(), visible)?;
                KeyAnswer::Page { keys, more }
            }
            KeyRequest::Generate(new, key_type) => {
                self.check_new(&new).and_then(|()| (user.record_use)())?;
                described(self.add(new, &PrivateKey::generate(key_type)?, true, Vec::new())?)
            }
            KeyRequest::Import(new, material, chain) => {
                self.check_new(&new).and_then(|()| (user.record_use)())?;
                described(self.add(new, &PrivateKey::import(&material)?, false, chain)?)
            }
            KeyRequest::Certify(key, chain) => described(self.keys.amend(&key, |info| {
                check_chain(&chain, &info.spki)?;
                info.chain = chain;
                Ok(())
            })?),
            KeyRequest::Delete(key) => described(self.keys.remove(&key)?),
            KeyRequest::Attest(label) if !visible(&label) => return Err(missing(&label)),
            KeyRequest::Attest(label) => {
                KeyAnswer::Origin(self.core.attester.sign(&self.origin(label)?))
            }
        })
    }

    fn check_new(&self, new: &NewKey) -> Result<(), Fault> {
        check_label(&new.label)?;
        if new.id.as_ref().is_some_and(|id| id.len() > MAX_ID) {
            return Err(Fault::limit(format!("a key's id may have {MAX_ID} bytes")));
        }
        let mechanisms = new.usage.as_ref().and_then(|usage| usage.mechanisms.as_ref());
        if mechanisms.is_some_and(|listed| listed.len() > MAX_MECHANISMS) {
            return Err(Fault::limit(format!("a key may list {MAX_MECHANISMS} mechanisms")));
        }
        self.keys.check_free(&new.label)
    }

    fn add(
        &self,
        new: NewKey,
        key: &PrivateKey,
        generated: bool,
        chain: Vec<Bytes>,
    ) -> Result<KeyInfo, Fault> {
        check_chain(&chain, key.spki())?;
        let public = key.public();
        if new.pkcs1_decrypt && !matches!(public, Public::Rsa { .. }) {
            return Err(Fault::failed("only an RSA key can decrypt"));
        }
        let info = KeyInfo {
            label: new.label,
            id: new.id.unwrap_or_else(|| Hash::Sha1.of(key.bits()).as_ref().to_vec().into()),
            key_type: key.key_type(),
            spki: key.spki().to_vec().into(),
            public,
            generated,
            pkcs1_decrypt: new.pkcs1_decrypt,
            chain,
            usage: new.usage,
        };
        self.keys.insert(KeyRecord { info, pkcs8: key.to_pkcs8()? })
    }

    fn origin(&self, label: String) -> Result<Origin, Fault> {
        let info = self.keys.record(&KeyRef { label, fingerprint: None })?.info;
        if !info.generated {
            return Err(Fault::failed(format!(
                "the key `{}` was imported, so the enclave cannot vouch for where it has been",
                Escaped(&info.label)
            )));
        }
        Ok(Origin { label: info.label, key_type: info.key_type, spki: info.spki })
    }
}

/// Certificates are only stored here, never trusted, so they need no parser. This check only
/// catches a mix-up.
fn check_chain(chain: &[Bytes], spki: &[u8]) -> Result<(), Fault> {
    if chain.iter().map(|certificate| certificate.len() + 32).sum::<usize>() > MAX_CHAIN {
        return Err(Fault::limit(format!("a key's certificates may have {MAX_CHAIN} bytes")));
    }
    match chain.first() {
        Some(leaf) if !leaf.windows(spki.len()).any(|window| window == spki) => {
            Err(Fault::failed("the first certificate is for another key"))
        }
        _ => Ok(()),
    }
}

fn missing(label: &str) -> Fault {
    let label = Escaped(label);
    Fault::missing(format!("there is no key `{label}`; `donjon key list` shows the keys"))
}
