//! What a key may be used for. It is set when the key is made, and binds the owner too.

use minicbor::{Decode, Encode};

use super::{Hash, Padding, Scheme};

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Usage {
    #[n(0)]
    pub sign: bool,
    #[n(1)]
    pub decrypt: bool,
    /// Verifying and encrypting need only the public key, so the enclave cannot enforce this flag
    /// or `encrypt`. That is left to clients.
    #[n(2)]
    pub verify: bool,
    #[n(3)]
    pub encrypt: bool,
    /// `None` allows every mechanism.
    #[n(4)]
    pub mechanisms: Option<Vec<Mechanism>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Encode, Decode)]
pub struct Mechanism {
    #[n(0)]
    pub algorithm: Algorithm,
    /// If set, the key signs only digests of this hash.
    #[n(1)]
    pub hash: Option<Hash>,
}

#[derive(Clone, Copy, Debug, PartialEq, Encode, Decode)]
#[cbor(index_only)]
pub enum Algorithm {
    #[n(0)]
    RsaPkcs1,
    #[n(1)]
    RsaPss,
    #[n(2)]
    RsaOaep,
    #[n(3)]
    Ecdsa,
    #[n(4)]
    Ed25519,
}

impl Usage {
    pub const ANY: Self =
        Self { sign: true, decrypt: true, verify: true, encrypt: true, mechanisms: None };

    pub fn allows_signing(&self, scheme: Scheme, input: &[u8]) -> bool {
        let algorithm = match scheme {
            Scheme::RsaPkcs1 => Algorithm::RsaPkcs1,
            Scheme::RsaPss { .. } => Algorithm::RsaPss,
            Scheme::Ecdsa | Scheme::EcdsaDer => Algorithm::Ecdsa,
            Scheme::Ed25519 => Algorithm::Ed25519,
        };
        let is_digest_of = |hash: Hash| match scheme {
            Scheme::RsaPkcs1 => (input.strip_prefix(&*hash.digest_info(&[])))
                .is_some_and(|digest| digest.len() == hash.size()),
            Scheme::RsaPss { hash: used, .. } => used == hash,
            _ => input.len() == hash.size(),
        };
        self.sign && self.lists(|it| it.algorithm == algorithm && it.hash.is_none_or(is_digest_of))
    }

    pub fn allows_decrypting(&self, padding: &Padding) -> bool {
        let algorithm = match padding {
            Padding::Oaep { .. } => Algorithm::RsaOaep,
            Padding::Pkcs1 => Algorithm::RsaPkcs1,
        };
        self.decrypt && self.lists(|it| *it == Mechanism { algorithm, hash: None })
    }

    pub fn lists(&self, fits: impl Fn(&Mechanism) -> bool) -> bool {
        self.mechanisms.as_ref().is_none_or(|listed| listed.iter().any(fits))
    }
}
