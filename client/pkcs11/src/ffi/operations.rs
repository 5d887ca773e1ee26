//! Cryptographic operations. A bad pointer is reported from inside the step, because it must end
//! the operation.

use cryptoki_sys::*;

use super::memory::{mechanism, slice};
use super::{BytePtr, SessionHandle};
use crate::functions::crypto::{
    StepResult, advance, begin, decrypt, digest, encrypt, sign, verify,
};
use crate::model::operation::Purpose;
use crate::state::{fork, module};
use crate::sys::buffer::Buffer;

type Length = CK_ULONG;

macro_rules! init_functions {
    ($($name:ident: $purpose:ident),*) => { entry_points! {$(
        fn $name(session: SessionHandle, given: *mut CK_MECHANISM, key: CK_OBJECT_HANDLE) {
            // SAFETY: PKCS#11's contract.
            begin(session, Purpose::$purpose, unsafe { mechanism(given) }, key)
        }
    )*}};
}

macro_rules! update_functions {
    ($($name:ident: $purpose:ident),*) => { entry_points! {$(
        fn $name(session: SessionHandle, data: BytePtr, length: Length) {
            // SAFETY: PKCS#11's contract.
            let data = unsafe { slice(data, length) };
            advance(session, Purpose::$purpose, |it| it.update(data?).map(|()| StepResult::Pending))
        }
    )*}};
}

init_functions!(C_SignInit: Sign, C_VerifyInit: Verify, C_DecryptInit: Decrypt, C_EncryptInit: Encrypt);
update_functions!(C_SignUpdate: Sign, C_VerifyUpdate: Verify, C_DigestUpdate: Digest);

entry_points! {
    fn C_Sign(session: SessionHandle, data: BytePtr, length: Length, output: BytePtr, size: *mut Length) {
        // SAFETY: PKCS#11's contract.
        let (data, output) = unsafe { (slice(data, length), Buffer::new(output, size)) };
        advance(session, Purpose::Sign, |it| sign(it, Some(data?), output?))
    }

    fn C_SignFinal(session: SessionHandle, output: BytePtr, size: *mut Length) {
        // SAFETY: PKCS#11's contract.
        let output = unsafe { Buffer::new(output, size) };
        advance(session, Purpose::Sign, |it| sign(it, None, output?))
    }

    fn C_Verify(session: SessionHandle, data: BytePtr, length: Length, signature: BytePtr, size: Length) {
        // SAFETY: PKCS#11's contract.
        let (data, signature) = unsafe { (slice(data, length), slice(signature, size)) };
        advance(session, Purpose::Verify, |it| verify(it, Some(data?), signature?))
    }

    fn C_VerifyFinal(session: SessionHandle, signature: BytePtr, size: Length) {
        // SAFETY: PKCS#11's contract.
        let signature = unsafe { slice(signature, size) };
        advance(session, Purpose::Verify, |it| verify(it, None, signature?))
    }

    fn C_Decrypt(session: SessionHandle, data: BytePtr, length: Length, output: BytePtr, size: *mut Length) {
        // SAFETY: PKCS#11's contract. The output may be the input's buffer, so the input is copied.
        let (data, output) = unsafe { (slice(data, length).map(Vec::from), Buffer::new(output, size)) };
        advance(session, Purpose::Decrypt, |it| decrypt(it, &data?, output?))
    }

    fn C_Encrypt(session: SessionHandle, data: BytePtr, length: Length, output: BytePtr, size: *mut Length) {
        // SAFETY: PKCS#11's contract.
        let (data, output) = unsafe { (slice(data, length), Buffer::new(output, size)) };
        advance(session, Purpose::Encrypt, |it| encrypt(it, data?, output?))
    }

    fn C_DigestInit(session: SessionHandle, given: *mut CK_MECHANISM) {
        // SAFETY: PKCS#11's contract.
        begin(session, Purpose::Digest, unsafe { mechanism(given) }, CK_INVALID_HANDLE)
    }

    fn C_Digest(session: SessionHandle, data: BytePtr, length: Length, output: BytePtr, size: *mut Length) {
        // SAFETY: PKCS#11's contract.
        let (data, output) = unsafe { (slice(data, length), Buffer::new(output, size)) };
        advance(session, Purpose::Digest, |it| digest(it, Some(data?), output?))
    }

    fn C_DigestFinal(session: SessionHandle, output: BytePtr, size: *mut Length) {
        // SAFETY: PKCS#11's contract.
        let output = unsafe { Buffer::new(output, size) };
        advance(session, Purpose::Digest, |it| digest(it, None, output?))
    }

    fn C_GenerateRandom(session: SessionHandle, output: BytePtr, length: Length) {
        module::lock()?.session(session)?;
        // SAFETY: PKCS#11's contract. The bytes are set before a reference to them is made.
        let output = unsafe {
            match (output.is_null(), length as usize) {
                (_, 0) => return Ok(()),
                (true, _) => return Err(CKR_ARGUMENTS_BAD),
                (false, length) => {
                    output.write_bytes(0, length);
                    std::slice::from_raw_parts_mut(output, length)
                }
            }
        };
        fork::postponed_during(|| aws_lc_rs::rand::fill(output)).map_err(|_| CKR_FUNCTION_FAILED)
    }
}
