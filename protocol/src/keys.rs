//! What is asked of a key store, and what it answers. No answer can hold a private key.

mod algorithms;
mod usage;

use std::fmt;

pub use algorithms::{Hash, KeyType, NotAKeyType, Padding, Scheme};
use minicbor::{Decode, Encode};
pub use usage::{Algorithm, Mechanism, Usage};
use zeroize::Zeroize;

use crate::crypto::{Digest, Signed, Statement};
use crate::encoding::Bytes;
use crate::fault::Fault;
use crate::text::Escaped;

pub const MAX_LABEL: usize = 255;
pub const MAX_ID: usize = 128;
pub const MAX_MECHANISMS: usize = 32;
/// The size of a key's certificates together.
pub const MAX_CHAIN: usize = 64 << 10;
/// The most keys in one answer to [`KeyRequest::List`].
pub const PAGE: usize = 256;

#[derive(Clone, Debug, Encode, Decode)]
pub enum KeyRequest {
    /// Answered by `Signature`.
    #[n(0)]
    Sign {
        #[n(0)]
        key: KeyRef,
        #[n(1)]
        scheme: Scheme,
        #[n(2)]
        input: Bytes,
    },
    /// Answered by `Plaintext`.
    #[n(1)]
    Decrypt {
        #[n(0)]
        key: KeyRef,
        #[n(1)]
        padding: Padding,
        #[n(2)]
        ciphertext: Bytes,
    },
    /// Answered by `Key`, which is empty if the caller can see no key with this label.
    #[n(2)]
    Describe(#[n(0)] String),
    /// Answered by `Page`, in the order of the labels.
    #[n(3)]
    List {
        /// Only keys with this id.
        #[n(0)]
        id: Option<Bytes>,
        /// The last label of the page before.
        #[n(1)]
        after: Option<String>,
    },
    /// Answered by `Key`.
    #[n(4)]
    Generate(#[n(0)] NewKey, #[n(1)] KeyType),
    /// Imports a key, with its certificates if it has any. Answered by `Key`.
    #[n(5)]
    Import(#[n(0)] NewKey, #[n(1)] Material, #[n(2)] Vec<Bytes>),
    /// Replaces the certificates. The first must be the key's own. Answered by `Key`.
    #[n(6)]
    Certify(#[n(0)] KeyRef, #[n(1)] Vec<Bytes>),
    /// Answered by `Key`, which describes the key that was deleted.
    #[n(7)]
    Delete(#[n(0)] KeyRef),
    /// Answered by `Origin`, for a key that was generated inside.
    #[n(8)]
    Attest(#[n(0)] String),
}

#[derive(Debug, Encode, Decode)]
pub enum KeyAnswer {
    #[n(0)]
    Signature(#[n(0)] Bytes),
    #[n(1)]
    Plaintext(#[n(0)] SecretBytes),
    #[n(2)]
    Key(#[n(0)] Option<Box<KeyInfo>>),
    #[n(3)]
    Page {
        #[n(0)]
        keys: Vec<KeyInfo>,
        #[n(1)]
        more: bool,
    },
    #[n(4)]
    Origin(#[n(0)] Signed<Origin>),
}

#[derive(Clone, Debug, Encode, Decode)]
pub struct KeyRef {
    #[n(0)]
    pub label: String,
    /// If this is given and another key has taken the label since, the request fails as if the key
    /// were missing.
    #[n(1)]
    pub fingerprint: Option<Digest>,
}

impl From<&str> for KeyRef {
    fn from(label: &str) -> Self {
        Self { label: label.into(), fingerprint: None }
    }
}

#[derive(Clone, Debug, Encode, Decode)]
pub struct NewKey {
    #[n(0)]
    pub label: String,
    /// PKCS#11's `CKA_ID`. By default the SHA-1 of the public key's bits, as in RFC 5280.
    #[n(1)]
    pub id: Option<Bytes>,
    /// Whether [`Padding::Pkcs1`] is allowed.
    #[n(2)]
    pub pkcs1_decrypt: bool,
    /// `None` allows all that the key's type can do.
    #[n(3)]
    pub usage: Option<Usage>,
}

impl From<&str> for NewKey {
    fn from(label: &str) -> Self {
        Self { label: label.into(), id: None, pkcs1_decrypt: false, usage: None }
    }
}

/// A label is any text that a pattern can name exactly and a terminal can show.
pub fn check_label(label: &str) -> Result<(), Fault> {
    let fits = (1..=MAX_LABEL).contains(&label.len());
    if fits && !label.contains('*') && label.trim() == label && Escaped(label).to_string() == label
    {
        return Ok(());
    }
    Err(Fault::failed(format!(
        "a key's label has 1 to {MAX_LABEL} bytes, with no `*`, no control character and no space \
         at either end"
    )))
}

/// All that is public about a key.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct KeyInfo {
    #[n(0)]
    pub label: String,
    #[n(1)]
    pub id: Bytes,
    #[n(2)]
    pub key_type: KeyType,
    /// A DER `SubjectPublicKeyInfo`.
    #[n(3)]
    pub spki: Bytes,
    #[n(4)]
    pub public: Public,
    /// Generated inside, and not imported.
    #[n(5)]
    pub generated: bool,
    #[n(6)]
    pub pkcs1_decrypt: bool,
    /// DER certificates, the key's own first.
    #[n(7)]
    pub chain: Vec<Bytes>,
    #[n(8)]
    pub usage: Option<Usage>,
}

impl KeyInfo {
    pub fn fingerprint(&self) -> Digest {
        Digest::of(&self.spki)
    }

    pub fn usage(&self) -> &Usage {
        self.usage.as_ref().unwrap_or(&Usage::ANY)
    }

    /// Names this key, and no later one with its label.
    pub fn reference(&self) -> KeyRef {
        KeyRef { label: self.label.clone(), fingerprint: Some(self.fingerprint()) }
    }
}

/// Numbers are big-endian, without leading zeros.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub enum Public {
    #[n(0)]
    Rsa {
        #[n(0)]
        modulus: Bytes,
        #[n(1)]
        exponent: Bytes,
    },
    /// An uncompressed SEC1 point, or Ed25519's 32 bytes.
    #[n(1)]
    Point(#[n(0)] Bytes),
}

/// A private key that is being imported. Numbers are big-endian.
#[derive(Clone, Debug, Encode, Decode)]
pub enum Material {
    /// Unencrypted DER.
    #[n(0)]
    Pkcs8(#[n(0)] SecretBytes),
    #[n(1)]
    Rsa {
        #[n(0)]
        modulus: Bytes,
        #[n(1)]
        public_exponent: Bytes,
        #[n(2)]
        private_exponent: SecretBytes,
        #[n(3)]
        primes: [SecretBytes; 2],
    },
    /// An ECDSA key's private number, or an Ed25519 key's seed.
    #[n(2)]
    Scalar(#[n(0)] KeyType, #[n(1)] SecretBytes),
}

/// An enclave's signed statement that it generated this key.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Origin {
    #[n(0)]
    pub label: String,
    #[n(1)]
    pub key_type: KeyType,
    #[n(2)]
    pub spki: Bytes,
}

impl Statement for Origin {
    const LABEL: &'static str = "donjon key origin 1";
}

/// Bytes that wipe themselves and print as redacted.
#[derive(Clone, Default, Encode, Decode)]
#[cbor(transparent)]
pub struct SecretBytes(#[cbor(n(0), with = "minicbor::bytes")] pub Vec<u8>);

impl From<&[u8]> for SecretBytes {
    fn from(bytes: &[u8]) -> Self {
        Self(bytes.to_vec())
    }
}

impl std::ops::Deref for SecretBytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for SecretBytes {
    fn drop(&mut self) {
        self.0.zeroize();
    }
}

impl fmt::Debug for SecretBytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("[secret]")
    }
}
