//! Signing, decrypting, and their public counterparts, from `C_…Init` to the result.
//!
//! The store does what needs the private key. Hashing, verifying and encrypting are done here.

use std::sync::Arc;

use aws_lc_rs::digest;
use cryptoki_sys::*;
use donjon_protocol::keys::{KeyAnswer, KeyRequest, Padding, Scheme, SecretBytes};

use crate::ffi::{Buffer, libcrypto};
use crate::mechanism::Mechanism;
use crate::objects::{Key, Part};
use crate::{Result, fork, module, store};

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Sign,
    Verify,
    Decrypt,
    Encrypt,
    Digest,
}

/// A session's operations, one for each [`Purpose`].
pub type Operations = [Option<Box<Operation>>; 5];

pub struct Operation {
    slot: CK_SLOT_ID,
    mechanism: Mechanism,
    /// A digest has none.
    key: Option<Arc<Key>>,
    input: Input,
    is_in_parts: bool,
    /// A plaintext that did not fit the caller's buffer, with its ciphertext.
    held: Option<(Vec<u8>, SecretBytes)>,
}

enum Input {
    Raw(Vec<u8>),
    Hashed(Box<digest::Context>),
}

#[derive(PartialEq)]
pub enum Progress {
    Pending,
    Finished,
}

pub fn begin(
    session: CK_SESSION_HANDLE,
    purpose: Purpose,
    mechanism: Result<Mechanism>,
    key: CK_OBJECT_HANDLE,
) -> Result {
    let mut module = module::lock()?;
    let state = module.session(session)?;
    let (slot, None) = (state.slot, &state.operations[purpose as usize]) else {
        return Err(CKR_OPERATION_ACTIVE);
    };
    let (usage, part) = match purpose {
        Purpose::Sign => (CKF_SIGN, Some(Part::Private)),
        Purpose::Verify => (CKF_VERIFY, Some(Part::Public)),
        Purpose::Decrypt => (CKF_DECRYPT, Some(Part::Private)),
        Purpose::Encrypt => (CKF_ENCRYPT, Some(Part::Public)),
        Purpose::Digest => (CKF_DIGEST, None),
    };
    let mut mechanism = mechanism?;
    mechanism.require(usage)?;
    if part == Some(Part::Private) {
        module.token(slot)?.caller()?;
    }
    let key = match (part, module.objects.get(slot, key)) {
        (None, _) => None,
        (Some(part), Some(object)) if object.part == part => Some(object.key),
        (_, Some(object)) if !matches!(object.part, Part::Certificate(_)) => {
            return Err(CKR_KEY_FUNCTION_NOT_PERMITTED);
        }
        _ => return Err(CKR_KEY_HANDLE_INVALID),
    };
    if let Some(key) = &key {
        mechanism.fit(&key.info)?;
        // The store refuses too. Said this early, a client can choose another key or mechanism.
        let usage = key.info.usage();
        let is_permitted = match purpose {
            Purpose::Sign => usage.sign,
            Purpose::Verify => usage.verify,
            Purpose::Decrypt => usage.decrypt,
            Purpose::Encrypt => usage.encrypt,
            Purpose::Digest => true,
        };
        if !is_permitted {
            return Err(CKR_KEY_FUNCTION_NOT_PERMITTED);
        }
        let is_pkcs1 = purpose == Purpose::Decrypt && mechanism.padding == Some(Padding::Pkcs1);
        if is_pkcs1 && !key.info.pkcs1_decrypt {
            return Err(CKR_MECHANISM_INVALID);
        }
    }
    let input = match mechanism.hash() {
        Some(hash) => Input::Hashed(Box::new(digest::Context::new(hash.algorithm()))),
        None => Input::Raw(Vec::new()),
    };
    let operation = Operation { slot, mechanism, key, input, is_in_parts: false, held: None };
    module.session(session)?.operations[purpose as usize] = Some(Box::new(operation));
    Ok(())
}

/// Takes a step with the module unlocked. Any error but a short buffer ends the operation.
pub fn advance(
    session: CK_SESSION_HANDLE,
    purpose: Purpose,
    step: impl FnOnce(&mut Operation) -> Result<Progress>,
) -> Result {
    let taken = module::lock()?.session(session)?.operations[purpose as usize].take();
    let mut operation = taken.ok_or(CKR_OPERATION_NOT_INITIALIZED)?;
    let progress = step(&mut operation);
    if matches!(progress, Ok(Progress::Pending) | Err(CKR_BUFFER_TOO_SMALL)) {
        module::lock()?.session(session)?.operations[purpose as usize] = Some(operation);
    }
    progress.map(drop)
}

impl Operation {
    fn key(&self) -> Result<&Key> {
        self.key.as_deref().ok_or(CKR_GENERAL_ERROR)
    }

    fn size(&self) -> Result<usize> {
        Ok(self.key()?.info.key_type.signature_size())
    }

    pub fn update(&mut self, data: &[u8]) -> Result<Progress> {
        self.is_in_parts = true;
        self.absorb(data).map(|()| Progress::Pending)
    }

    fn absorb(&mut self, data: &[u8]) -> Result {
        let most = self.key.as_ref().map(|key| *self.mechanism.input_lengths(&key.info).end());
        match &mut self.input {
            Input::Hashed(context) => context.update(data),
            Input::Raw(bytes) if Some(bytes.len() + data.len()) <= most => bytes.extend(data),
            Input::Raw(_) => return Err(CKR_DATA_LEN_RANGE),
        }
        Ok(())
    }

    /// What the key is applied to. `whole` is the data of a call that takes all of it at once.
    fn conclude(&mut self, whole: Option<&[u8]>) -> Result<Vec<u8>> {
        match whole {
            Some(_) if self.is_in_parts => return Err(CKR_OPERATION_ACTIVE),
            Some(data) => self.absorb(data)?,
            None => {}
        }
        match std::mem::replace(&mut self.input, Input::Raw(Vec::new())) {
            Input::Hashed(context) => Ok(match (self.mechanism.scheme, self.mechanism.hash()) {
                (Some(Scheme::RsaPkcs1), Some(hash)) => hash.digest_info(context.finish().as_ref()),
                _ => context.finish().as_ref().into(),
            }),
            Input::Raw(bytes) => {
                let fits = self.mechanism.input_lengths(&self.key()?.info).contains(&bytes.len());
                if fits { Ok(bytes) } else { Err(CKR_DATA_LEN_RANGE) }
            }
        }
    }

    pub fn digest(&mut self, whole: Option<&[u8]>, output: Buffer) -> Result<Progress> {
        if !output.reserve(self.mechanism.hash().ok_or(CKR_GENERAL_ERROR)?.size())? {
            return Ok(Progress::Pending);
        }
        output.fill(&self.conclude(whole)?).map(|()| Progress::Finished)
    }

    pub fn sign(&mut self, whole: Option<&[u8]>, output: Buffer) -> Result<Progress> {
        if !output.reserve(self.size()?)? {
            return Ok(Progress::Pending);
        }
        let mut input = self.conclude(whole)?;
        if self.mechanism.scheme == Some(Scheme::Ecdsa) {
            // ECDSA uses no more than the length of the curve's order.
            input.truncate(self.size()? / 2);
        }
        let request = KeyRequest::Sign {
            input: input.into(),
            key: self.key()?.reference.clone(),
            scheme: self.mechanism.scheme.ok_or(CKR_GENERAL_ERROR)?,
        };
        match store::ask(self.slot, &request)? {
            KeyAnswer::Signature(signature) if signature.len() == self.size()? => {
                output.fill(&signature).map(|()| Progress::Finished)
            }
            _ => Err(CKR_DEVICE_ERROR),
        }
    }

    pub fn verify(&mut self, whole: Option<&[u8]>, signature: &[u8]) -> Result<Progress> {
        if signature.len() != self.size()? {
            return Err(CKR_SIGNATURE_LEN_RANGE);
        }
        let (input, key) = (self.conclude(whole)?, &self.key()?.info);
        let scheme = self.mechanism.scheme.ok_or(CKR_GENERAL_ERROR)?;
        let verdict = fork::shielded(|| libcrypto::verify(key, scheme, &input, signature));
        verdict.map(|()| Progress::Finished).ok_or(CKR_SIGNATURE_INVALID)
    }

    pub fn encrypt(&mut self, plaintext: &[u8], output: Buffer) -> Result<Progress> {
        if !output.reserve(self.size()?)? {
            return Ok(Progress::Pending);
        }
        let (plaintext, key) = (SecretBytes(self.conclude(Some(plaintext))?), &self.key()?.info);
        let padding = self.mechanism.padding.as_ref().ok_or(CKR_GENERAL_ERROR)?;
        let ciphertext = fork::shielded(|| libcrypto::encrypt(key, padding, &plaintext));
        output.fill(&ciphertext.ok_or(CKR_FUNCTION_FAILED)?).map(|()| Progress::Finished)
    }

    /// A query is answered with the modulus's length, and a short buffer with the exact one.
    pub fn decrypt(&mut self, ciphertext: &[u8], output: Buffer) -> Result<Progress> {
        if ciphertext.len() != self.size()? {
            return Err(CKR_ENCRYPTED_DATA_LEN_RANGE);
        }
        if output.is_query() {
            return output.reserve(self.size()?).map(|_| Progress::Pending);
        }
        let plaintext = match self.held.take() {
            Some((earlier, plaintext)) if earlier == ciphertext => plaintext,
            _ => self.ask_to_decrypt(ciphertext)?,
        };
        let (_, plaintext) = self.held.insert((ciphertext.into(), plaintext));
        output.fill(plaintext).map(|()| Progress::Finished)
    }

    fn ask_to_decrypt(&self, ciphertext: &[u8]) -> Result<SecretBytes> {
        let request = KeyRequest::Decrypt {
            key: self.key()?.reference.clone(),
            padding: self.mechanism.padding.clone().ok_or(CKR_GENERAL_ERROR)?,
            ciphertext: ciphertext.to_vec().into(),
        };
        match store::ask(self.slot, &request)? {
            KeyAnswer::Plaintext(plaintext) => Ok(plaintext),
            _ => Err(CKR_DEVICE_ERROR),
        }
    }
}
