//! The types of key, and the ways in which they sign and decrypt.

use std::fmt;
use std::str::FromStr;

use aws_lc_rs::digest;
use minicbor::{Decode, Encode};

use crate::encoding::Bytes;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub enum KeyType {
    /// With the bits of its modulus: 2048 to 4096.
    #[n(0)]
    Rsa(#[n(0)] u32),
    #[n(1)]
    P256,
    #[n(2)]
    P384,
    #[n(3)]
    Ed25519,
}

impl KeyType {
    /// The types that can be generated.
    pub const ALL: [Self; 6] =
        [Self::Rsa(2048), Self::Rsa(3072), Self::Rsa(4096), Self::P256, Self::P384, Self::Ed25519];

    /// In bytes. For ECDSA, this is the size of the fixed-width form and not of DER.
    pub fn signature_size(self) -> usize {
        match self {
            Self::Rsa(bits) => bits.div_ceil(8) as usize,
            Self::P256 | Self::Ed25519 => 64,
            Self::P384 => 96,
        }
    }
}

impl fmt::Display for KeyType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rsa(bits) => f.pad(&format!("rsa{bits}")),
            Self::P256 => f.pad("p256"),
            Self::P384 => f.pad("p384"),
            Self::Ed25519 => f.pad("ed25519"),
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the types of key are rsa2048, rsa3072, rsa4096, p256, p384 and ed25519")]
pub struct NotAKeyType;

impl FromStr for KeyType {
    type Err = NotAKeyType;

    fn from_str(text: &str) -> Result<Self, NotAKeyType> {
        let name = text.to_ascii_lowercase().replace('-', "");
        Self::ALL.into_iter().find(|known| known.to_string() == name).ok_or(NotAKeyType)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub enum Scheme {
    /// PKCS#1 v1.5 over the input as it is: see [`Hash::digest_info`].
    #[n(0)]
    RsaPkcs1,
    /// Over a digest.
    #[n(1)]
    RsaPss {
        #[n(0)]
        hash: Hash,
        #[n(1)]
        mask: Hash,
        /// In bytes.
        #[n(2)]
        salt: u16,
    },
    /// Over a digest of any length. The signature is `r` and `s` at fixed width.
    #[n(2)]
    Ecdsa,
    /// The same, with the signature in DER.
    #[n(3)]
    EcdsaDer,
    /// Over the whole message.
    #[n(4)]
    Ed25519,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub enum Padding {
    #[n(0)]
    Oaep {
        #[n(0)]
        hash: Hash,
        #[n(1)]
        mask: Hash,
        #[n(2)]
        label: Bytes,
    },
    /// PKCS#1 v1.5. Bad padding gives no error, but a pseudorandom plaintext.
    #[n(1)]
    Pkcs1,
}

impl Default for Padding {
    fn default() -> Self {
        Self::Oaep { hash: Hash::Sha256, mask: Hash::Sha256, label: Vec::new().into() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(index_only)]
pub enum Hash {
    #[n(0)]
    Sha1,
    #[n(1)]
    Sha224,
    #[n(2)]
    Sha256,
    #[n(3)]
    Sha384,
    #[n(4)]
    Sha512,
}

impl Hash {
    pub fn algorithm(self) -> &'static digest::Algorithm {
        match self {
            Self::Sha1 => &digest::SHA1_FOR_LEGACY_USE_ONLY,
            Self::Sha224 => &digest::SHA224,
            Self::Sha256 => &digest::SHA256,
            Self::Sha384 => &digest::SHA384,
            Self::Sha512 => &digest::SHA512,
        }
    }

    pub fn size(self) -> usize {
        self.algorithm().output_len()
    }

    pub fn of(self, message: &[u8]) -> digest::Digest {
        digest::digest(self.algorithm(), message)
    }

    /// What [`Scheme::RsaPkcs1`] signs for a digest of this kind (RFC 8017, section 9.2).
    pub fn digest_info(self, digest: &[u8]) -> Vec<u8> {
        let prefix: &[u8] = match self {
            Self::Sha1 => b"\x30\x21\x30\x09\x06\x05\x2b\x0e\x03\x02\x1a",
            Self::Sha224 => b"\x30\x2d\x30\x0d\x06\x09\x60\x86\x48\x01\x65\x03\x04\x02\x04",
            Self::Sha256 => b"\x30\x31\x30\x0d\x06\x09\x60\x86\x48\x01\x65\x03\x04\x02\x01",
            Self::Sha384 => b"\x30\x41\x30\x0d\x06\x09\x60\x86\x48\x01\x65\x03\x04\x02\x02",
            Self::Sha512 => b"\x30\x51\x30\x0d\x06\x09\x60\x86\x48\x01\x65\x03\x04\x02\x03",
        };
        [prefix, &[0x05, 0x00, 0x04, self.size() as u8], digest].concat()
    }

    /// PSS as TLS and X.509 use it: one hash throughout, and a salt as long as the digest.
    pub fn pss(self) -> Scheme {
        Scheme::RsaPss { hash: self, mask: self, salt: self.size() as u16 }
    }
}
