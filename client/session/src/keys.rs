//! The requests of a key store, each with the type of its answer.

use donjon_protocol::crypto::Signed;
use donjon_protocol::encoding::Bytes;
use donjon_protocol::fault::Fault;
use donjon_protocol::keys::{
    Hash, KeyAnswer, KeyInfo, KeyRef, KeyRequest, KeyType, Material, NewKey, Origin, Padding,
    Scheme, SecretBytes,
};
use donjon_protocol::text::Escaped;

use crate::{Error, Result, Session};

impl Session {
    /// `None` also for a key that the caller may not see.
    pub fn find_key(&mut self, label: &str) -> Result<Option<KeyInfo>> {
        match self.key(KeyRequest::Describe(label.into()))? {
            KeyAnswer::Key(info) => Ok(info.map(|info| *info)),
            _ => Err(Error::unexpected()),
        }
    }

    pub fn key_info(&mut self, label: &str) -> Result<KeyInfo> {
        self.find_key(label)?.ok_or_else(|| {
            let label = Escaped(label);
            Fault::missing(format!("there is no key `{label}`; `donjon key list` shows the keys"))
                .into()
        })
    }

    /// The keys that the caller may see, in the order of their labels.
    pub fn keys(&mut self) -> Result<Vec<KeyInfo>> {
        self.list_keys(None)
    }

    pub fn keys_with_id(&mut self, id: &[u8]) -> Result<Vec<KeyInfo>> {
        self.list_keys(Some(id.to_vec().into()))
    }

    fn list_keys(&mut self, id: Option<Bytes>) -> Result<Vec<KeyInfo>> {
        let mut all = Vec::<KeyInfo>::new();
        loop {
            let after = all.last().map(|key| key.label.clone());
            let KeyAnswer::Page { keys, more } =
                self.key(KeyRequest::List { id: id.clone(), after })?
            else {
                return Err(Error::unexpected());
            };
            all.extend(keys);
            if !more {
                return Ok(all);
            }
        }
    }

    pub fn sign(
        &mut self,
        key: impl Into<KeyRef>,
        scheme: Scheme,
        input: &[u8],
    ) -> Result<Vec<u8>> {
        match self.key(KeyRequest::Sign {
            key: key.into(),
            scheme,
            input: input.to_vec().into(),
        })? {
            KeyAnswer::Signature(signature) => Ok(signature.into()),
            _ => Err(Error::unexpected()),
        }
    }

    /// PKCS#1 v1.5 or DER ECDSA over the message's SHA-256, or Ed25519 over the message.
    pub fn sign_message(&mut self, key: &KeyInfo, message: &[u8]) -> Result<Vec<u8>> {
        match key.key_type {
            KeyType::Ed25519 => self.sign(key.reference(), Scheme::Ed25519, message),
            _ => self.sign_digest(key, Hash::Sha256, Hash::Sha256.of(message).as_ref()),
        }
    }

    /// PKCS#1 v1.5 or DER ECDSA, as `openssl dgst` verifies.
    pub fn sign_digest(&mut self, key: &KeyInfo, hash: Hash, digest: &[u8]) -> Result<Vec<u8>> {
        match key.key_type {
            KeyType::Rsa(_) => {
                self.sign(key.reference(), Scheme::RsaPkcs1, &hash.digest_info(digest))
            }
            _ => self.sign(key.reference(), Scheme::EcdsaDer, digest),
        }
    }

    pub fn decrypt(
        &mut self,
        key: impl Into<KeyRef>,
        padding: Padding,
        ciphertext: &[u8],
    ) -> Result<SecretBytes> {
        let ciphertext = ciphertext.to_vec().into();
        match self.key(KeyRequest::Decrypt { key: key.into(), padding, ciphertext })? {
            KeyAnswer::Plaintext(plaintext) => Ok(plaintext),
            _ => Err(Error::unexpected()),
        }
    }

    pub fn generate_key(&mut self, new: impl Into<NewKey>, key_type: KeyType) -> Result<KeyInfo> {
        self.change_key(KeyRequest::Generate(new.into(), key_type))
    }

    pub fn import_key(
        &mut self,
        new: impl Into<NewKey>,
        material: Material,
        chain: Vec<Bytes>,
    ) -> Result<KeyInfo> {
        self.change_key(KeyRequest::Import(new.into(), material, chain))
    }

    /// Replaces the key's certificates, of which the first is its own.
    pub fn certify_key(&mut self, key: impl Into<KeyRef>, chain: Vec<Bytes>) -> Result<KeyInfo> {
        self.change_key(KeyRequest::Certify(key.into(), chain))
    }

    pub fn delete_key(&mut self, key: impl Into<KeyRef>) -> Result<KeyInfo> {
        self.change_key(KeyRequest::Delete(key.into()))
    }

    fn change_key(&mut self, request: KeyRequest) -> Result<KeyInfo> {
        match self.key(request)? {
            KeyAnswer::Key(Some(info)) => Ok(*info),
            _ => Err(Error::unexpected()),
        }
    }

    /// The enclave's signed statement that it generated the key. It is checked together with
    /// [`Session::evidence`].
    pub fn attest_key(&mut self, label: &str) -> Result<Signed<Origin>> {
        match self.key(KeyRequest::Attest(label.into()))? {
            KeyAnswer::Origin(origin) => Ok(origin),
            _ => Err(Error::unexpected()),
        }
    }
}
