//! Hashes, secrets and signatures over aws-lc. Every use carries a label of its own.

use std::fmt;
use std::marker::PhantomData;
use std::str::FromStr;

use aws_lc_rs::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use aws_lc_rs::{digest, hkdf};
use minicbor::{Decode, Encode};
use zeroize::Zeroize;

use crate::encoding::{Bytes, Cbor, DecodeError, decode, encode};

pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).expect("the random generator aborts rather than fails");
    bytes
}

macro_rules! public_bytes {
    ($(#[$doc:meta])* $name:ident, $size:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Encode, Decode)]
        #[cbor(transparent)]
        pub struct $name(#[cbor(n(0), with = "minicbor::bytes")] pub [u8; $size]);

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }
    };
}

public_bytes!(
    /// A SHA-256 hash.
    Digest, 32
);
public_bytes!(
    /// A random value that names or salts something.
    Nonce, 16
);
public_bytes!(
    /// An Ed25519 public key, written `ed25519:HEX`.
    PublicKey, 32
);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        let mut hasher = Hasher::default();
        hasher.update(bytes);
        hasher.finish()
    }

    pub fn labelled(label: &str, value: &impl Encode<()>) -> Self {
        Self::of(&encode(&(label, value)))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

#[derive(Clone)]
pub struct Hasher(digest::Context);

impl Default for Hasher {
    fn default() -> Self {
        Self(digest::Context::new(&digest::SHA256))
    }
}

impl Hasher {
    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    pub fn finish(self) -> Digest {
        Digest(self.0.finish().as_ref().try_into().expect("SHA-256 has 32 bytes"))
    }
}

impl std::io::Write for Hasher {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

impl Nonce {
    pub fn random() -> Self {
        Self(random())
    }
}

impl fmt::Display for Nonce {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ed25519:{}", hex::encode(self.0))
    }
}

#[derive(Debug, thiserror::Error)]
#[error("not a public key: `donjon whoami` prints one, as ed25519: and 64 hex digits")]
pub struct NotAKey;

impl FromStr for PublicKey {
    type Err = NotAKey;

    fn from_str(text: &str) -> Result<Self, NotAKey> {
        let text = text.trim().to_ascii_lowercase();
        let digits = text.strip_prefix("ed25519:").ok_or(NotAKey)?;
        hex::FromHex::from_hex(digits).map(Self).map_err(|_| NotAKey)
    }
}

/// 32 secret bytes: a symmetric key, or the seed of a signing key.
#[derive(Clone, Encode, Decode)]
#[cbor(transparent)]
pub struct Secret(#[cbor(n(0), with = "minicbor::bytes")] pub [u8; 32]);

impl Secret {
    pub fn random() -> Self {
        Self(random())
    }

    /// HKDF-SHA256 of `material`, for one purpose and context.
    pub fn derive_from(material: &[u8], label: &str, context: &impl Encode<()>) -> Self {
        let mut key = Self([0; 32]);
        hkdf::Salt::new(hkdf::HKDF_SHA256, b"donjon")
            .extract(material)
            .expand(&[&encode(&(label, context))], hkdf::HKDF_SHA256)
            .and_then(|output| output.fill(&mut key.0))
            .expect("32 bytes are within HKDF's range");
        key
    }

    pub fn derive(&self, label: &str, context: &impl Encode<()>) -> Self {
        Self::derive_from(&self.0, label, context)
    }

    pub fn public_key(&self) -> PublicKey {
        PublicKey(self.key_pair().public_key().as_ref().try_into().expect("Ed25519 has 32 bytes"))
    }

    pub fn sign<T: Statement>(&self, statement: &T) -> Signed<T> {
        let body = Bytes::from(encode(statement));
        let signature = self.key_pair().sign(&encode(&(T::LABEL, &body)));
        Signed { body, signature: signature.as_ref().to_vec().into(), statement: PhantomData }
    }

    pub(crate) fn key_pair(&self) -> Ed25519KeyPair {
        Ed25519KeyPair::from_seed_unchecked(&self.0).expect("any 32 bytes are a seed")
    }
}

impl Drop for Secret {
    fn drop(&mut self) {
        self.0.zeroize();
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("[secret]")
    }
}

/// Something that is signed. Its label keeps one kind of statement from passing for another.
pub trait Statement: Cbor {
    const LABEL: &'static str;
}

/// A statement that can be read only by checking its signature.
#[derive(Clone, Debug, Encode, Decode)]
pub struct Signed<T> {
    #[n(0)]
    body: Bytes,
    #[n(1)]
    signature: Bytes,
    #[cbor(skip)]
    statement: PhantomData<T>,
}

#[derive(Debug, thiserror::Error)]
pub enum SignatureError {
    #[error("the signature does not match")]
    Forged,
    #[error(transparent)]
    Malformed(#[from] DecodeError),
}

impl<T: Statement> Signed<T> {
    pub fn verify(&self, signer: &PublicKey) -> Result<T, SignatureError> {
        UnparsedPublicKey::new(&ED25519, &signer.0)
            .verify(&encode(&(T::LABEL, &self.body)), &self.signature)
            .map_err(|_| SignatureError::Forged)?;
        Ok(decode(&self.body)?)
    }
}
