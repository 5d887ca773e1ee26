//! What a caller has the key store hand to aws-lc: keys to import, and inputs to sign or decrypt.
//! Also the key files that such keys come from.

use std::sync::LazyLock;

use aws_lc_rs::signature::{self, UnparsedPublicKey, VerificationAlgorithm};
use donjon_keyfiles::{public_bits, read_certificates, read_key};
use donjon_keystore::PrivateKey;
use donjon_protocol::encoding::{Bytes, decode, encode};
use donjon_protocol::keys::{Hash, KeyType, Material, Padding, Scheme};
use rcgen::{CertificateParams, KeyPair};

use crate::accepted;
use crate::input::tagged;

const MESSAGE: &[u8] = b"a message";

static KEYS: LazyLock<[PrivateKey; 4]> = LazyLock::new(|| {
    [KeyType::Rsa(2048), KeyType::P256, KeyType::P384, KeyType::Ed25519]
        .map(|key_type| PrivateKey::generate(key_type).unwrap())
});

pub fn check(input: &[u8]) -> Option<()> {
    match input.split_first()? {
        (b'm', material) => check_import(&decode(material).ok()?),
        (b'p', pkcs8) => check_import(&Material::Pkcs8(pkcs8.into())),
        (b'f', file) => {
            accepted(read_certificates(file));
            check_import(&accepted(read_key(file, None))?.material)
        }
        (b's', request) => check_signing(decode(request).ok()?),
        (b'd', request) => check_decryption(decode(request).ok()?),
        _ => None,
    }
}

/// A key that is taken signs, and the public key that the store shows verifies it.
fn check_import(material: &Material) -> Option<()> {
    let key = accepted(PrivateKey::import(material))?;
    let digest = Hash::Sha256.of(MESSAGE).as_ref().to_vec();
    let (scheme, input, algorithm): (_, _, &dyn VerificationAlgorithm) = match key.key_type() {
        KeyType::Rsa(_) => (Hash::Sha256.pss(), digest, &signature::RSA_PSS_2048_8192_SHA256),
        KeyType::P256 => (Scheme::Ecdsa, digest, &signature::ECDSA_P256_SHA256_FIXED),
        KeyType::P384 => (Scheme::EcdsaDer, digest, &signature::ECDSA_P384_SHA256_ASN1),
        KeyType::Ed25519 => (Scheme::Ed25519, MESSAGE.into(), &signature::ED25519),
    };
    let public = UnparsedPublicKey::new(algorithm, public_bits(key.spki()).unwrap());
    public.verify(MESSAGE, &key.sign(scheme, &input).unwrap()).unwrap();
    Some(())
}

/// What does not fit is refused before the library sees it.
fn check_signing((index, scheme, input): (usize, Scheme, Bytes)) -> Option<()> {
    let key = KEYS.get(index)?;
    let signed = key.sign(scheme, &input);
    assert!(!signed.as_ref().is_err_and(|fault| fault.message.contains("library")));
    let size = signed.ok()?.len();
    assert!(scheme == Scheme::EcdsaDer || size == key.key_type().signature_size());
    Some(())
}

/// No one guesses OAEP's padding, and bad PKCS#1 padding gives the same plaintext each time.
fn check_decryption((padding, ciphertext): (Padding, Bytes)) -> Option<()> {
    let decrypt = || KEYS[0].decrypt(&padding, &ciphertext).ok().map(|plain| plain.to_vec());
    let plaintext = decrypt();
    if padding == Padding::Pkcs1 {
        assert!(plaintext.is_some() || ciphertext.len() != 256 || ciphertext[0] >= 0x80);
        assert_eq!(decrypt(), plaintext);
    } else {
        assert_eq!(plaintext, None);
    }
    (ciphertext.len() == 256).then_some(())
}

pub fn seeds() -> Vec<Vec<u8>> {
    let bytes = |length| Bytes::from(vec![7; length]);
    let scalar = |key_type| Material::Scalar(key_type, bytes(32)[..].into());
    let mut seeds = vec![
        tagged(b's', encode(&(0, Scheme::RsaPkcs1, bytes(51)))),
        tagged(b's', encode(&(0, Hash::Sha384.pss(), bytes(48)))),
        tagged(b's', encode(&(1, Scheme::Ecdsa, bytes(32)))),
        tagged(b's', encode(&(2, Scheme::EcdsaDer, bytes(48)))),
        tagged(b's', encode(&(3, Scheme::Ed25519, bytes(9)))),
        tagged(b'd', encode(&(Padding::default(), bytes(256)))),
        tagged(b'd', encode(&(Padding::Pkcs1, bytes(256)))),
        tagged(b'm', encode(&scalar(KeyType::P256))),
        tagged(b'm', encode(&scalar(KeyType::Ed25519))),
    ];
    let algorithms =
        [&rcgen::PKCS_RSA_SHA256, &rcgen::PKCS_ECDSA_P384_SHA384, &rcgen::PKCS_ED25519];
    let pairs = algorithms.map(|algorithm| KeyPair::generate_for(algorithm).unwrap());
    for pair in &pairs {
        let certificate = CertificateParams::default().self_signed(pair).unwrap();
        seeds.push(tagged(b'f', pair.serialize_pem() + &certificate.pem()));
        seeds.extend([b'f', b'p'].map(|tag| tagged(tag, pair.serialize_der())));
    }
    seeds.push(tagged(b'm', encode(&rsa_numbers(pairs[0].serialized_der()))));
    seeds
}

fn rsa_numbers(pkcs8: &[u8]) -> Material {
    let pkcs1 = elements(elements(pkcs8)[0])[2];
    let numbers = elements(elements(pkcs1)[0]);
    Material::Rsa {
        modulus: numbers[1].to_vec().into(),
        public_exponent: numbers[2].to_vec().into(),
        private_exponent: numbers[3].into(),
        primes: [numbers[4].into(), numbers[5].into()],
    }
}

/// The contents of each element in a row of them, in DER.
fn elements(mut der: &[u8]) -> Vec<&[u8]> {
    let next = || {
        let length = match der.split_off(..2)?[1] as usize {
            short @ ..0x80 => short,
            long => der.split_off(..long - 0x80)?.iter().fold(0, |n, it| n << 8 | *it as usize),
        };
        der.split_off(..length)
    };
    std::iter::from_fn(next).collect()
}
