//! Signing, decrypting, and their public counterparts, from `C_…Init` to the result.
//!
//! The store does what needs the private key. Hashing, verifying and encrypting are done here.

use cryptoki_sys::*;
use donjon_protocol::keys::{KeyAnswer, KeyRequest, Padding, Scheme, SecretBytes};

use crate::model::mechanism::CheckedMechanism;
use crate::model::objects::KeyPart;
use crate::model::operation::{ActiveOperation, Purpose};
use crate::state::{fork, module};
use crate::sys::buffer::Buffer;
use crate::sys::libcrypto;
use crate::{Result, store};

#[derive(PartialEq)]
pub enum StepResult {
    Pending,
    Finished,
}

pub fn begin(
    session: CK_SESSION_HANDLE,
    purpose: Purpose,
    mechanism: Result<CheckedMechanism>,
    key: CK_OBJECT_HANDLE,
) -> Result {
    let mut module = module::lock()?;
    let state = module.session(session)?;
    let (slot, None) = (state.slot, &state.operations[purpose as usize]) else {
        return Err(CKR_OPERATION_ACTIVE);
    };
    let (usage, part) = match purpose {
        Purpose::Sign => (CKF_SIGN, Some(KeyPart::Private)),
        Purpose::Verify => (CKF_VERIFY, Some(KeyPart::Public)),
        Purpose::Decrypt => (CKF_DECRYPT, Some(KeyPart::Private)),
        Purpose::Encrypt => (CKF_ENCRYPT, Some(KeyPart::Public)),
        Purpose::Digest => (CKF_DIGEST, None),
    };
    let mut mechanism = mechanism?;
    mechanism.require(usage)?;
    if part == Some(KeyPart::Private) {
        module.token(slot)?.caller()?;
    }
    let key = match (part, module.objects.get(slot, key)) {
        (None, _) => None,
        (Some(part), Some(object)) if object.part == part => Some(object.key),
        (_, Some(object)) if !matches!(object.part, KeyPart::Certificate(_)) => {
            return Err(CKR_KEY_FUNCTION_NOT_PERMITTED);
        }
        _ => return Err(CKR_KEY_HANDLE_INVALID),
    };
    if let Some(key) = &key {
        mechanism.fit(&key.info)?;
        // The store would refuse too, but failing this early lets a client choose another key or
        // mechanism.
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
    let operation = ActiveOperation::new(slot, mechanism, key);
    module.session(session)?.operations[purpose as usize] = Some(Box::new(operation));
    Ok(())
}

/// Takes a step with the module unlocked. Any error but a short buffer ends the operation.
pub fn advance(
    session: CK_SESSION_HANDLE,
    purpose: Purpose,
    step: impl FnOnce(&mut ActiveOperation) -> Result<StepResult>,
) -> Result {
    let taken = module::lock()?.session(session)?.operations[purpose as usize].take();
    let mut operation = taken.ok_or(CKR_OPERATION_NOT_INITIALIZED)?;
    let progress = step(&mut operation);
    if matches!(progress, Ok(StepResult::Pending) | Err(CKR_BUFFER_TOO_SMALL)) {
        module::lock()?.session(session)?.operations[purpose as usize] = Some(operation);
    }
    progress.map(drop)
}

pub fn digest(
    operation: &mut ActiveOperation,
    whole: Option<&[u8]>,
    output: Buffer,
) -> Result<StepResult> {
    if !output.reserve(operation.mechanism.hash().ok_or(CKR_GENERAL_ERROR)?.size())? {
        return Ok(StepResult::Pending);
    }
    output.fill(&operation.conclude(whole)?).map(|()| StepResult::Finished)
}

pub fn sign(
    operation: &mut ActiveOperation,
    whole: Option<&[u8]>,
    output: Buffer,
) -> Result<StepResult> {
    if !output.reserve(operation.size()?)? {
        return Ok(StepResult::Pending);
    }
    let mut input = operation.conclude(whole)?;
    if operation.mechanism.scheme == Some(Scheme::Ecdsa) {
        // ECDSA uses no more than the length of the curve's order.
        input.truncate(operation.size()? / 2);
    }
    let request = KeyRequest::Sign {
        input: input.into(),
        key: operation.key()?.reference.clone(),
        scheme: operation.mechanism.scheme.ok_or(CKR_GENERAL_ERROR)?,
    };
    match store::ask(operation.slot, &request)? {
        KeyAnswer::Signature(signature) if signature.len() == operation.size()? => {
            output.fill(&signature).map(|()| StepResult::Finished)
        }
        _ => Err(CKR_DEVICE_ERROR),
    }
}

pub fn verify(
    operation: &mut ActiveOperation,
    whole: Option<&[u8]>,
    signature: &[u8],
) -> Result<StepResult> {
    if signature.len() != operation.size()? {
        return Err(CKR_SIGNATURE_LEN_RANGE);
    }
    let (input, key) = (operation.conclude(whole)?, &operation.key()?.info);
    let scheme = operation.mechanism.scheme.ok_or(CKR_GENERAL_ERROR)?;
    let verdict = fork::postponed_during(|| libcrypto::verify(key, scheme, &input, signature));
    verdict.map(|()| StepResult::Finished).ok_or(CKR_SIGNATURE_INVALID)
}

pub fn encrypt(
    operation: &mut ActiveOperation,
    plaintext: &[u8],
    output: Buffer,
) -> Result<StepResult> {
    if !output.reserve(operation.size()?)? {
        return Ok(StepResult::Pending);
    }
    let (plaintext, key) =
        (SecretBytes(operation.conclude(Some(plaintext))?), &operation.key()?.info);
    let padding = operation.mechanism.padding.as_ref().ok_or(CKR_GENERAL_ERROR)?;
    let ciphertext = fork::postponed_during(|| libcrypto::encrypt(key, padding, &plaintext));
    output.fill(&ciphertext.ok_or(CKR_FUNCTION_FAILED)?).map(|()| StepResult::Finished)
}

/// A query for the length is given that of the modulus. A short buffer is told the plaintext's
/// exact length.
pub fn decrypt(
    operation: &mut ActiveOperation,
    ciphertext: &[u8],
    output: Buffer,
) -> Result<StepResult> {
    if ciphertext.len() != operation.size()? {
        return Err(CKR_ENCRYPTED_DATA_LEN_RANGE);
    }
    if output.is_query() {
        return output.reserve(operation.size()?).map(|_| StepResult::Pending);
    }
    let plaintext = match operation.held.take() {
        Some((earlier, plaintext)) if earlier == ciphertext => plaintext,
        _ => ask_to_decrypt(operation, ciphertext)?,
    };
    let (_, plaintext) = operation.held.insert((ciphertext.into(), plaintext));
    output.fill(plaintext).map(|()| StepResult::Finished)
}

fn ask_to_decrypt(operation: &ActiveOperation, ciphertext: &[u8]) -> Result<SecretBytes> {
    let request = KeyRequest::Decrypt {
        key: operation.key()?.reference.clone(),
        padding: operation.mechanism.padding.clone().ok_or(CKR_GENERAL_ERROR)?,
        ciphertext: ciphertext.to_vec().into(),
    };
    match store::ask(operation.slot, &request)? {
        KeyAnswer::Plaintext(plaintext) => Ok(plaintext),
        _ => Err(CKR_DEVICE_ERROR),
    }
}
