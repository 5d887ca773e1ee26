//! Cryptographic operations. Pointers are read inside each step, since a bad one ends the operation.

use cryptoki_sys::*;

use super::memory::{Buffer, mechanism, slice};
use crate::operation::{Purpose, advance, begin};
use crate::{fork, module};

type Session = CK_SESSION_HANDLE;
type Bytes = *mut CK_BYTE;
type Length = CK_ULONG;

macro_rules! beginnings {
    ($($name:ident: $purpose:ident),*) => { entry_points! {$(
        fn $name(session: Session, given: *mut CK_MECHANISM, key: CK_OBJECT_HANDLE) {
            // SAFETY: PKCS#11's contract.
            begin(session, Purpose::$purpose, unsafe { mechanism(given) }, key)
        }
    )*}};
}

macro_rules! updates {
    ($($name:ident: $purpose:ident),*) => { entry_points! {$(
        fn $name(session: Session, data: Bytes, length: Length) {
            // SAFETY: PKCS#11's contract.
            let data = unsafe { slice(data, length) };
            advance(session, Purpose::$purpose, |it| it.update(data?))
        }
    )*}};
}

beginnings!(C_SignInit: Sign, C_VerifyInit: Verify, C_DecryptInit: Decrypt, C_EncryptInit: Encrypt);
updates!(C_SignUpdate: Sign, C_VerifyUpdate: Verify, C_DigestUpdate: Digest);

entry_points! {
    fn C_Sign(session: Session, data: Bytes, length: Length, output: Bytes, size: *mut Length) {
        // SAFETY: PKCS#11's contract.
        let (data, output) = unsafe { (slice(data, length), Buffer::new(output, size)) };
        advance(session, Purpose::Sign, |it| it.sign(Some(data?), output?))
    }

    fn C_SignFinal(session: Session, output: Bytes, size: *mut Length) {
        // SAFETY: PKCS#11's contract.
        let output = unsafe { Buffer::new(output, size) };
        advance(session, Purpose::Sign, |it| it.sign(None, output?))
    }

    fn C_Verify(session: Session, data: Bytes, length: Length, signature: Bytes, size: Length) {
        // SAFETY: PKCS#11's contract.
        let (data, signature) = unsafe { (slice(data, length), slice(signature, size)) };
        advance(session, Purpose::Verify, |it| it.verify(Some(data?), signature?))
    }

    fn C_VerifyFinal(session: Session, signature: Bytes, size: Length) {
        // SAFETY: PKCS#11's contract.
        let signature = unsafe { slice(signature, size) };
        advance(session, Purpose::Verify, |it| it.verify(None, signature?))
    }

    fn C_Decrypt(session: Session, data: Bytes, length: Length, output: Bytes, size: *mut Length) {
        // SAFETY: PKCS#11's contract. The output may be the input's buffer, so the input is copied.
        let (data, output) = unsafe { (slice(data, length).map(Vec::from), Buffer::new(output, size)) };
        advance(session, Purpose::Decrypt, |it| it.decrypt(&data?, output?))
    }

    fn C_Encrypt(session: Session, data: Bytes, length: Length, output: Bytes, size: *mut Length) {
        // SAFETY: PKCS#11's contract.
        let (data, output) = unsafe { (slice(data, length), Buffer::new(output, size)) };
        advance(session, Purpose::Encrypt, |it| it.encrypt(data?, output?))
    }

    fn C_DigestInit(session: Session, given: *mut CK_MECHANISM) {
        // SAFETY: PKCS#11's contract.
        begin(session, Purpose::Digest, unsafe { mechanism(given) }, CK_INVALID_HANDLE)
    }

    fn C_Digest(session: Session, data: Bytes, length: Length, output: Bytes, size: *mut Length) {
        // SAFETY: PKCS#11's contract.
        let (data, output) = unsafe { (slice(data, length), Buffer::new(output, size)) };
        advance(session, Purpose::Digest, |it| it.digest(Some(data?), output?))
    }

    fn C_DigestFinal(session: Session, output: Bytes, size: *mut Length) {
        // SAFETY: PKCS#11's contract.
        let output = unsafe { Buffer::new(output, size) };
        advance(session, Purpose::Digest, |it| it.digest(None, output?))
    }

    fn C_GenerateRandom(session: Session, output: Bytes, length: Length) {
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
        fork::shielded(|| aws_lc_rs::rand::fill(output)).map_err(|_| CKR_FUNCTION_FAILED)
    }
}
