//! PKCS#1 v1.5 unpadding with implicit rejection (draft-irtf-cfrg-rsa-guidance, section 7), which
//! aws-lc lacks. It gives the same bytes as OpenSSL 3.2 and later.
//!
//! Bad padding gives a plaintext that is derived from the key and the ciphertext, and no branch or
//! address depends on which of the two is returned. So there is no oracle for Bleichenbacher.

use aws_lc_rs::hmac;
use donjon_protocol::keys::{Hash, SecretBytes};
use subtle::{Choice, ConditionallySelectable, ConstantTimeEq, ConstantTimeLess};
use zeroize::Zeroizing;

/// `00 02` and eight bytes of padding come before the zero that ends it.
const EARLIEST_SEPARATOR: u16 = 10;
const LENGTH_CANDIDATES: usize = 128;

/// All three arguments are as long as the modulus.
pub fn unpad(padded: &[u8], ciphertext: &[u8], private_exponent: &[u8]) -> SecretBytes {
    let size = padded.len() as u16;
    let secret = hmac::Key::new(hmac::HMAC_SHA256, Hash::Sha256.of(private_exponent).as_ref());
    let key = hmac::Key::new(hmac::HMAC_SHA256, hmac::sign(&secret, ciphertext).as_ref());
    let mut message = expand(&key, b"message", padded.len());

    let bound = size - EARLIEST_SEPARATOR;
    let mut other_length = 0;
    for pair in expand(&key, b"length", 2 * LENGTH_CANDIDATES).chunks_exact(2) {
        let candidate =
            u16::from_be_bytes([pair[0], pair[1]]) & (u16::MAX >> bound.leading_zeros());
        other_length.conditional_assign(&candidate, candidate.ct_lt(&bound));
    }

    let (mut separator, mut found) = (0u16, Choice::from(0));
    for (index, byte) in (0..).zip(padded).skip(2) {
        let is_zero = byte.ct_eq(&0);
        separator.conditional_assign(&index, is_zero & !found);
        found |= is_zero;
    }
    let good = padded[0].ct_eq(&0) & padded[1].ct_eq(&2) & !separator.ct_lt(&EARLIEST_SEPARATOR);

    for (byte, real) in message.iter_mut().zip(padded) {
        byte.conditional_assign(real, good);
    }
    let start =
        u16::conditional_select(&size.wrapping_sub(other_length), &separator.wrapping_add(1), good);
    message[start.into()..].into()
}

fn expand(key: &hmac::Key, label: &[u8], length: usize) -> Zeroizing<Vec<u8>> {
    let bits = (length as u16 * 8).to_be_bytes();
    let mut output = Zeroizing::new(vec![0; length]);
    for (counter, block) in (0u16..).zip(output.chunks_mut(32)) {
        let tag = hmac::sign(key, &[&counter.to_be_bytes(), label, &bits].concat());
        block.copy_from_slice(&tag.as_ref()[..block.len()]);
    }
    output
}
