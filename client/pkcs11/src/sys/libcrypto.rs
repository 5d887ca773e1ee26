//! Public-key operations. AWS-LC's safe interface takes neither a bare digest nor a salt length.

use std::ptr::{NonNull, null_mut};

use aws_lc_rs::signature::{ED25519, UnparsedPublicKey};
use aws_lc_sys::*;
use donjon_protocol::keys::{Hash, KeyInfo, Padding, Public, Scheme};
use pkcs8::der::Encode;
use pkcs8::der::asn1::UintRef;

struct PkeyContext(NonNull<EVP_PKEY_CTX>);

impl PkeyContext {
    fn new(spki: &[u8]) -> Option<Self> {
        let mut source = CBS { data: spki.as_ptr(), len: spki.len() };
        // SAFETY: the source outlives the parse, and the context takes its own reference to the key.
        unsafe {
            let key = NonNull::new(EVP_parse_public_key(&mut source))?;
            let context = EVP_PKEY_CTX_new(key.as_ptr(), null_mut());
            EVP_PKEY_free(key.as_ptr());
            NonNull::new(context).map(Self)
        }
    }
}

impl Drop for PkeyContext {
    fn drop(&mut self) {
        // SAFETY: the context is this value's alone.
        unsafe {
            EVP_PKEY_CTX_free(self.0.as_ptr());
            ERR_clear_error();
        }
    }
}

fn done(status: i32) -> Option<()> {
    (status == 1).then_some(())
}

fn digest(hash: Hash) -> *const EVP_MD {
    // SAFETY: each gives a pointer to a constant.
    unsafe {
        match hash {
            Hash::Sha1 => EVP_sha1(),
            Hash::Sha224 => EVP_sha224(),
            Hash::Sha256 => EVP_sha256(),
            Hash::Sha384 => EVP_sha384(),
            Hash::Sha512 => EVP_sha512(),
        }
    }
}

pub fn verify(key: &KeyInfo, scheme: Scheme, input: &[u8], signature: &[u8]) -> Option<()> {
    let signature = match (scheme, &key.public) {
        (Scheme::Ed25519, Public::Point(point)) => {
            return UnparsedPublicKey::new(&ED25519, &point[..]).verify(input, signature).ok();
        }
        (Scheme::Ecdsa, _) => {
            let (r, s) = signature.split_at(signature.len() / 2);
            [UintRef::new(r).ok()?, UintRef::new(s).ok()?].to_der().ok()?
        }
        _ => signature.to_vec(),
    };
    let owner = PkeyContext::new(&key.spki)?;
    let context = owner.0.as_ptr();
    // SAFETY: `owner` keeps the context, and each pointer comes with its slice's length.
    unsafe {
        done(EVP_PKEY_verify_init(context))?;
        if let Scheme::RsaPss { hash, mask, salt } = scheme {
            done(EVP_PKEY_CTX_set_rsa_padding(context, RSA_PKCS1_PSS_PADDING))?;
            done(EVP_PKEY_CTX_set_signature_md(context, digest(hash)))?;
            done(EVP_PKEY_CTX_set_rsa_mgf1_md(context, digest(mask)))?;
            done(EVP_PKEY_CTX_set_rsa_pss_saltlen(context, salt.into()))?;
        }
        let (start, length) = (signature.as_ptr(), signature.len());
        done(EVP_PKEY_verify(context, start, length, input.as_ptr(), input.len()))
    }
}

pub fn encrypt(key: &KeyInfo, padding: &Padding, plaintext: &[u8]) -> Option<Vec<u8>> {
    let owner = PkeyContext::new(&key.spki)?;
    let context = owner.0.as_ptr();
    let mut ciphertext = vec![0; key.key_type.signature_size()];
    let mut length = ciphertext.len();
    // SAFETY: `owner` keeps the context alive, and each pointer comes with its slice's length. The
    // context frees the label's copy once it has accepted it.
    unsafe {
        done(EVP_PKEY_encrypt_init(context))?;
        if let Padding::Oaep { hash, mask, label } = padding {
            done(EVP_PKEY_CTX_set_rsa_padding(context, RSA_PKCS1_OAEP_PADDING))?;
            done(EVP_PKEY_CTX_set_rsa_oaep_md(context, digest(*hash)))?;
            done(EVP_PKEY_CTX_set_rsa_mgf1_md(context, digest(*mask)))?;
            if !label.is_empty() {
                let copy = NonNull::new(OPENSSL_memdup(label.as_ptr().cast(), label.len()))?;
                done(EVP_PKEY_CTX_set0_rsa_oaep_label(context, copy.as_ptr().cast(), label.len()))?;
            }
        }
        let output = ciphertext.as_mut_ptr();
        done(EVP_PKEY_encrypt(context, output, &mut length, plaintext.as_ptr(), plaintext.len()))?;
    }
    Some(ciphertext)
}
