//! Signing and decrypting.

use std::marker::PhantomData;
use std::ptr::null_mut;

use aws_lc_sys as sys;
use donjon_protocol::keys::{Hash, SecretBytes};

use super::{LcObject, Pair, built, succeeded};

/// The RSA or EC key inside a pair, which keeps it alive.
pub struct BorrowedKey<'a, T> {
    pub(super) key: *mut T,
    pair: PhantomData<&'a Pair>,
}

pub struct EcdsaSignature(LcObject<sys::ECDSA_SIG>);

fn digest(hash: Hash) -> *const sys::EVP_MD {
    // SAFETY: each gives a static object.
    unsafe {
        match hash {
            Hash::Sha1 => sys::EVP_sha1(),
            Hash::Sha224 => sys::EVP_sha224(),
            Hash::Sha256 => sys::EVP_sha256(),
            Hash::Sha384 => sys::EVP_sha384(),
            Hash::Sha512 => sys::EVP_sha512(),
        }
    }
}

/// `write` gets a buffer of `capacity` bytes, and a length that starts at `capacity` and that it
/// sets to what it has written.
fn output(capacity: usize, write: impl FnOnce(*mut u8, &mut usize) -> i32) -> Option<Vec<u8>> {
    let (mut bytes, mut length) = (SecretBytes(vec![0; capacity]), capacity);
    succeeded(write(bytes.0.as_mut_ptr(), &mut length))?;
    bytes.0.truncate(length);
    Some(std::mem::take(&mut bytes.0))
}

impl Pair {
    pub fn rsa(&self) -> Option<BorrowedKey<'_, sys::RSA>> {
        // SAFETY: the pair is live and of this type.
        let key =
            (self.id() == sys::EVP_PKEY_RSA).then(|| unsafe { sys::EVP_PKEY_get0_RSA(self.0.0) });
        key.map(|key| BorrowedKey { key, pair: PhantomData })
    }

    pub fn ec(&self) -> Option<BorrowedKey<'_, sys::EC_KEY>> {
        // SAFETY: the pair is live and of this type.
        let key =
            (self.id() == sys::EVP_PKEY_EC).then(|| unsafe { sys::EVP_PKEY_get0_EC_KEY(self.0.0) });
        key.map(|key| BorrowedKey { key, pair: PhantomData })
    }

    pub fn decrypt_oaep(
        &self,
        input: &[u8],
        hash: Hash,
        mask: Hash,
        label: &[u8],
    ) -> Option<SecretBytes> {
        // SAFETY: the key and the context are live, and slices are used within their lengths. The
        // context owns the copy of the label once it has accepted it.
        unsafe {
            let context =
                LcObject::new(sys::EVP_PKEY_CTX_new(self.0.0, null_mut()), sys::EVP_PKEY_CTX_free)?;
            succeeded(sys::EVP_PKEY_decrypt_init(context.0))?;
            succeeded(sys::EVP_PKEY_CTX_set_rsa_padding(context.0, sys::RSA_PKCS1_OAEP_PADDING))?;
            succeeded(sys::EVP_PKEY_CTX_set_rsa_oaep_md(context.0, digest(hash)))?;
            succeeded(sys::EVP_PKEY_CTX_set_rsa_mgf1_md(context.0, digest(mask)))?;
            if !label.is_empty() {
                let copy = LcObject::new(
                    sys::OPENSSL_memdup(label.as_ptr().cast(), label.len()),
                    sys::OPENSSL_free,
                )?;
                succeeded(sys::EVP_PKEY_CTX_set0_rsa_oaep_label(
                    context.0,
                    copy.0.cast(),
                    label.len(),
                ))?;
                std::mem::forget(copy);
            }
            let plaintext = output(input.len(), |out, length| {
                sys::EVP_PKEY_decrypt(context.0, out, length, input.as_ptr(), input.len())
            });
            plaintext.map(SecretBytes)
        }
    }
}

type Getter = unsafe extern "C" fn(*const sys::RSA) -> *const sys::BIGNUM;

impl BorrowedKey<'_, sys::RSA> {
    pub fn bits(&self) -> usize {
        // SAFETY: the key is live.
        unsafe { sys::RSA_bits(self.key) as usize }
    }

    pub fn size(&self) -> usize {
        self.bits().div_ceil(8)
    }

    /// One of the key's numbers, padded to the length of the modulus.
    fn padded(&self, get: Getter) -> Option<Vec<u8>> {
        // SAFETY: the key is live and has all its numbers, and `out` has room for `size`.
        output(self.size(), |out, size| unsafe { sys::BN_bn2bin_padded(out, *size, get(self.key)) })
    }

    pub fn modulus(&self) -> Vec<u8> {
        self.padded(sys::RSA_get0_n).unwrap_or_default()
    }

    pub fn exponent(&self) -> Vec<u8> {
        self.padded(sys::RSA_get0_e).into_iter().flatten().skip_while(|byte| *byte == 0).collect()
    }

    pub fn private_exponent(&self) -> Option<SecretBytes> {
        self.padded(sys::RSA_get0_d).map(SecretBytes)
    }

    pub fn sign_pkcs1(&self, input: &[u8]) -> Option<Vec<u8>> {
        let (capacity, padding) = (self.size(), sys::RSA_PKCS1_PADDING);
        // SAFETY: the key is live, and both buffers are used within their lengths.
        output(capacity, |out, length| unsafe {
            sys::RSA_sign_raw(self.key, length, out, capacity, input.as_ptr(), input.len(), padding)
        })
    }

    pub fn sign_pss(&self, input: &[u8], hash: Hash, mask: Hash, salt: u16) -> Option<Vec<u8>> {
        let (capacity, hash, mask) = (self.size(), digest(hash), digest(mask));
        let (start, size, salt) = (input.as_ptr(), input.len(), salt.into());
        // SAFETY: the key is live, and both buffers are used within their lengths.
        output(capacity, |out, length| unsafe {
            sys::RSA_sign_pss_mgf1(self.key, length, out, capacity, start, size, hash, mask, salt)
        })
    }

    /// The result still has its padding.
    pub fn decrypt_raw(&self, input: &[u8]) -> Option<SecretBytes> {
        let (capacity, padding) = (self.size(), sys::RSA_NO_PADDING);
        // SAFETY: the key is live, and both buffers are used within their lengths.
        let padded = output(capacity, |out, length| unsafe {
            sys::RSA_decrypt(self.key, length, out, capacity, input.as_ptr(), input.len(), padding)
        });
        padded.map(SecretBytes)
    }
}

impl BorrowedKey<'_, sys::EC_KEY> {
    pub fn sign(&self, digest: &[u8]) -> Option<EcdsaSignature> {
        // SAFETY: the key is live, the slice is read within its length, and the result is new.
        unsafe {
            let signature = sys::ECDSA_do_sign(digest.as_ptr(), digest.len(), self.key);
            LcObject::new(signature, sys::ECDSA_SIG_free).map(EcdsaSignature)
        }
    }
}

impl EcdsaSignature {
    /// `r` and `s`, in half of `size` each.
    pub fn fixed(&self, size: usize) -> Option<Vec<u8>> {
        let half = size / 2;
        // SAFETY: the signature is live, and both halves lie within `size` bytes.
        output(size, |out, _| unsafe {
            sys::BN_bn2bin_padded(out, half, sys::ECDSA_SIG_get0_r(self.0.0))
                & sys::BN_bn2bin_padded(out.add(half), half, sys::ECDSA_SIG_get0_s(self.0.0))
        })
    }

    pub fn der(&self) -> Option<Vec<u8>> {
        // SAFETY: the builder and the signature are live.
        built(|out| unsafe { sys::ECDSA_SIG_marshal(out, self.0.0) })
    }
}
