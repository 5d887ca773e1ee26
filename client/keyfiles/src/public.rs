//! A public key in the forms that other programs want.

use donjon_protocol::keys::{KeyInfo, KeyType, Public};
use pkcs8::SubjectPublicKeyInfoRef;
use pkcs8::der::Decode;
use ssh_key::Mpint;
use ssh_key::public::{EcdsaPublicKey, Ed25519PublicKey, KeyData, RsaPublicKey};

use crate::{Error, Result};

const DAMAGED: Error = Error::Damaged("the public key");

/// The key in a `SubjectPublicKeyInfo`, without its algorithm.
pub fn public_bits(spki: &[u8]) -> Result<&[u8]> {
    let parsed = SubjectPublicKeyInfoRef::from_der(spki).map_err(|_| DAMAGED)?;
    Ok(parsed.subject_public_key.raw_bytes())
}

/// A line of `authorized_keys`, with the label as its comment.
pub fn openssh_line(key: &KeyInfo) -> Result<String> {
    let line = || {
        let data: KeyData = match (&key.public, key.key_type) {
            (Public::Rsa { modulus, exponent }, _) => {
                RsaPublicKey::new(positive(exponent)?, positive(modulus)?)?.into()
            }
            (Public::Point(point), KeyType::Ed25519) => {
                Ed25519PublicKey::try_from(&point[..])?.into()
            }
            (Public::Point(point), _) => EcdsaPublicKey::from_sec1_bytes(point)?.into(),
        };
        ssh_key::PublicKey::new(data, key.label.as_str()).to_openssh()
    };
    line().map_err(|_| DAMAGED)
}

/// SSH's numbers have a sign bit.
fn positive(number: &[u8]) -> ssh_key::Result<Mpint> {
    let sign: &[u8] = if number.first() >= Some(&0x80) { &[0] } else { &[] };
    Ok(Mpint::from_bytes(&[sign, number].concat())?)
}
