//! AES-256-GCM under a key derived for one purpose, with a random nonce for each message.
//!
//! The nonce is not a counter, since that would repeat when the host runs two copies of an enclave.

use aws_lc_rs::aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};
use donjon_protocol::crypto::Secret;
use minicbor::Encode;

pub const TAG_LEN: usize = 16;
pub const OVERHEAD: usize = NONCE_LEN + TAG_LEN;

pub struct DerivedCipher(RandomizedNonceKey);

impl DerivedCipher {
    pub fn new(key: &Secret, label: &str, context: &impl Encode<()>) -> Self {
        let key = key.derive(label, context);
        Self(RandomizedNonceKey::new(&AES_256_GCM, &key.0).expect("the key has 32 bytes"))
    }

    /// Encrypts `buffer[start..]` in place, and appends the nonce and the tag.
    pub fn seal(&self, bound_to: &[u8], buffer: &mut Vec<u8>, start: usize) {
        let sealed = self.0.seal_in_place_separate_tag(Aad::from(bound_to), &mut buffer[start..]);
        let (nonce, tag) = sealed.expect("the message is far below GCM's limit");
        buffer.extend(tag.as_ref());
        buffer.extend(nonce.as_ref());
    }

    pub fn open<'a>(&self, bound_to: &[u8], sealed: &'a mut [u8]) -> Option<&'a [u8]> {
        let (body, nonce) = sealed.split_last_chunk_mut::<NONCE_LEN>()?;
        let nonce = Nonce::assume_unique_for_key(*nonce);
        self.0.open_in_place(nonce, Aad::from(bound_to), body).ok().map(|plain| &*plain)
    }
}

/// The tag of a message that [`DerivedCipher::seal`] made.
pub fn tag(sealed: &[u8]) -> [u8; TAG_LEN] {
    *sealed[..sealed.len() - NONCE_LEN].last_chunk().expect("a sealed message has a tag")
}
