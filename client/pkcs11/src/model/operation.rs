//! What an operation remembers between `C_…Init` and its result.

use std::sync::Arc;

use aws_lc_rs::digest;
use cryptoki_sys::*;
use donjon_protocol::keys::{Scheme, SecretBytes};

use super::mechanism::CheckedMechanism;
use super::objects::KnownKey;
use crate::Result;

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Sign,
    Verify,
    Decrypt,
    Encrypt,
    Digest,
}

/// A session's operations, one for each [`Purpose`].
pub type Operations = [Option<Box<ActiveOperation>>; 5];

pub struct ActiveOperation {
    pub slot: CK_SLOT_ID,
    pub mechanism: CheckedMechanism,
    /// `None` for a digest.
    key: Option<Arc<KnownKey>>,
    input: OperationInput,
    is_in_parts: bool,
    /// A plaintext that did not fit the caller's buffer, with its ciphertext.
    pub held: Option<(Vec<u8>, SecretBytes)>,
}

enum OperationInput {
    Raw(Vec<u8>),
    Hashed(Box<digest::Context>),
}

impl ActiveOperation {
    pub fn new(slot: CK_SLOT_ID, mechanism: CheckedMechanism, key: Option<Arc<KnownKey>>) -> Self {
        let input = match mechanism.hash() {
            Some(hash) => OperationInput::Hashed(Box::new(digest::Context::new(hash.algorithm()))),
            None => OperationInput::Raw(Vec::new()),
        };
        Self { slot, mechanism, key, input, is_in_parts: false, held: None }
    }

    pub fn key(&self) -> Result<&KnownKey> {
        self.key.as_deref().ok_or(CKR_GENERAL_ERROR)
    }

    /// The length of the key's signatures, and of its ciphertexts.
    pub fn size(&self) -> Result<usize> {
        Ok(self.key()?.info.key_type.signature_size())
    }

    pub fn update(&mut self, data: &[u8]) -> Result {
        self.is_in_parts = true;
        self.absorb(data)
    }

    fn absorb(&mut self, data: &[u8]) -> Result {
        let most = self.key.as_ref().map(|key| *self.mechanism.input_lengths(&key.info).end());
        match &mut self.input {
            OperationInput::Hashed(context) => context.update(data),
            OperationInput::Raw(bytes) if Some(bytes.len() + data.len()) <= most => {
                bytes.extend(data)
            }
            OperationInput::Raw(_) => return Err(CKR_DATA_LEN_RANGE),
        }
        Ok(())
    }

    /// Ends the input, and gives what the key is to be applied to. `whole` is the data of a
    /// single-part call.
    pub fn conclude(&mut self, whole: Option<&[u8]>) -> Result<Vec<u8>> {
        match whole {
            Some(_) if self.is_in_parts => return Err(CKR_OPERATION_ACTIVE),
            Some(data) => self.absorb(data)?,
            None => {}
        }
        match std::mem::replace(&mut self.input, OperationInput::Raw(Vec::new())) {
            OperationInput::Hashed(context) => {
                Ok(match (self.mechanism.scheme, self.mechanism.hash()) {
                    (Some(Scheme::RsaPkcs1), Some(hash)) => {
                        hash.digest_info(context.finish().as_ref())
                    }
                    _ => context.finish().as_ref().into(),
                })
            }
            OperationInput::Raw(bytes) => {
                let fits = self.mechanism.input_lengths(&self.key()?.info).contains(&bytes.len());
                if fits { Ok(bytes) } else { Err(CKR_DATA_LEN_RANGE) }
            }
        }
    }
}
