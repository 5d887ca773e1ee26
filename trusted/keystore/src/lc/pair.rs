//! Making, reading and writing a key pair.

use std::ptr::{null, null_mut};

use aws_lc_sys as sys;
use donjon_protocol::crypto::Secret;
use donjon_protocol::keys::{KeyType, SecretBytes};

use super::{LcObject, built, succeeded};

/// Larger than any accepted key needs. These bound the work that a bad key can cause.
const MAX_NUMBER: usize = 2048;
const MAX_PKCS8: usize = 16 << 10;
const UNCOMPRESSED: sys::point_conversion_form_t =
    sys::point_conversion_form_t::POINT_CONVERSION_UNCOMPRESSED;

/// A key pair, which always has its private half.
pub struct Pair(pub(super) LcObject<sys::EVP_PKEY>);

// SAFETY: a key is not changed once it is made, and aws-lc locks what it caches inside one.
unsafe impl Send for Pair {}
// SAFETY: as above.
unsafe impl Sync for Pair {}

fn number(bytes: &[u8]) -> Option<LcObject<sys::BIGNUM>> {
    (bytes.len() <= MAX_NUMBER).then_some(())?;
    // SAFETY: the slice is read within its length, into a new number.
    unsafe { LcObject::new(sys::BN_bin2bn(bytes.as_ptr(), bytes.len(), null_mut()), sys::BN_free) }
}

fn empty_ec(curve: KeyType) -> Option<LcObject<sys::EC_KEY>> {
    let name = match curve {
        KeyType::P256 => sys::NID_X9_62_prime256v1,
        KeyType::P384 => sys::NID_secp384r1,
        _ => return None,
    };
    // SAFETY: it gives a new object.
    unsafe { LcObject::new(sys::EC_KEY_new_by_curve_name(name), sys::EC_KEY_free) }
}

impl Pair {
    /// `set` is one of the `EVP_PKEY_set1_` functions.
    fn holding<T>(
        key: &LcObject<T>,
        set: unsafe extern "C" fn(*mut sys::EVP_PKEY, *mut T) -> i32,
    ) -> Option<Self> {
        // SAFETY: both objects are live, and `set` takes a reference of its own.
        unsafe {
            let pair = LcObject::new(sys::EVP_PKEY_new(), sys::EVP_PKEY_free)?;
            succeeded(set(pair.0, key.0)).map(|()| Self(pair))
        }
    }

    pub fn generate_rsa(bits: u32) -> Option<Self> {
        let exponent = number(&[1, 0, 1])?;
        // SAFETY: the key is new and the exponent live; the callback is optional.
        unsafe {
            let rsa = LcObject::new(sys::RSA_new(), sys::RSA_free)?;
            succeeded(sys::RSA_generate_key_ex(rsa.0, bits as i32, exponent.0, null_mut()))?;
            Self::holding(&rsa, sys::EVP_PKEY_set1_RSA)
        }
    }

    pub fn generate_ec(curve: KeyType) -> Option<Self> {
        let ec = empty_ec(curve)?;
        // SAFETY: the key is live and has its curve.
        succeeded(unsafe { sys::EC_KEY_generate_key(ec.0) })?;
        Self::holding(&ec, sys::EVP_PKEY_set1_EC_KEY)
    }

    pub fn from_seed(seed: &[u8]) -> Option<Self> {
        let (kind, size) = (sys::EVP_PKEY_ED25519, seed.len());
        // SAFETY: the slice is read within its length, into a new key.
        unsafe {
            let pair = sys::EVP_PKEY_new_raw_private_key(kind, null_mut(), seed.as_ptr(), size);
            LcObject::new(pair, sys::EVP_PKEY_free).map(Self)
        }
    }

    pub fn from_scalar(curve: KeyType, scalar: &[u8]) -> Option<Self> {
        let (ec, scalar) = (empty_ec(curve)?, number(scalar)?);
        // SAFETY: every object is live, the setters copy, and the nulls are optional arguments.
        unsafe {
            let group = sys::EC_KEY_get0_group(ec.0);
            let point = LcObject::new(sys::EC_POINT_new(group), sys::EC_POINT_free)?;
            succeeded(sys::EC_KEY_set_private_key(ec.0, scalar.0))?;
            succeeded(sys::EC_POINT_mul(group, point.0, scalar.0, null(), null(), null_mut()))?;
            succeeded(sys::EC_KEY_set_public_key(ec.0, point.0))?;
            succeeded(sys::EC_KEY_check_key(ec.0))?;
        }
        Self::holding(&ec, sys::EVP_PKEY_set1_EC_KEY)
    }

    /// From n, e, d, p and q. The library checks that they fit together.
    pub fn from_rsa(numbers: [&[u8]; 5]) -> Option<Self> {
        let [n, e, d, p, q] = numbers.map(number);
        let (n, e, d, p, q) = (n?, e?, d?, p?, q?);
        let (less, dp, dq, inverse) = (number(&[])?, number(&[])?, number(&[])?, number(&[])?);
        // SAFETY: every object is live, results go to numbers of their own, and
        // `RSA_new_private_key` copies.
        unsafe {
            let scratch = LcObject::new(sys::BN_CTX_new(), sys::BN_CTX_free)?;
            for (exponent, prime) in [(&dp, &p), (&dq, &q)] {
                succeeded(sys::BN_sub(less.0, prime.0, sys::BN_value_one()))?;
                succeeded(sys::BN_nnmod(exponent.0, d.0, less.0, scratch.0))?;
            }
            (!sys::BN_mod_inverse(inverse.0, q.0, p.0, scratch.0).is_null()).then_some(())?;
            let rsa = sys::RSA_new_private_key(n.0, e.0, d.0, p.0, q.0, dp.0, dq.0, inverse.0);
            Self::holding(&LcObject::new(rsa, sys::RSA_free)?, sys::EVP_PKEY_set1_RSA)
        }
    }

    pub fn from_pkcs8(der: &[u8]) -> Option<Self> {
        (der.len() <= MAX_PKCS8).then_some(())?;
        let mut input = sys::CBS { data: der.as_ptr(), len: der.len() };
        // SAFETY: `input` is a view of the slice, and the result is a new key.
        let pair =
            unsafe { LcObject::new(sys::EVP_parse_private_key(&mut input), sys::EVP_PKEY_free) };
        let pair = pair.filter(|_| input.len == 0).map(Self)?;
        if let Some(ec) = pair.ec() {
            // SAFETY: the key is live, and no other thread has it yet.
            unsafe { sys::EC_KEY_set_conv_form(ec.key, UNCOMPRESSED) };
        }
        Some(pair)
    }

    pub(super) fn id(&self) -> i32 {
        // SAFETY: the key is live.
        unsafe { sys::EVP_PKEY_id(self.0.0) }
    }

    pub fn key_type(&self) -> Option<KeyType> {
        if let Some(rsa) = self.rsa() {
            return Some(KeyType::Rsa(rsa.bits() as u32));
        }
        let Some(ec) = self.ec() else {
            return (self.id() == sys::EVP_PKEY_ED25519).then_some(KeyType::Ed25519);
        };
        // SAFETY: the key is live, and one with a private half has a curve.
        match unsafe { sys::EC_GROUP_get_curve_name(sys::EC_KEY_get0_group(ec.key)) } {
            sys::NID_X9_62_prime256v1 => Some(KeyType::P256),
            sys::NID_secp384r1 => Some(KeyType::P384),
            _ => None,
        }
    }

    pub fn pkcs8(&self) -> Option<SecretBytes> {
        // SAFETY: the builder and the key are live.
        built(|out| unsafe { sys::EVP_marshal_private_key(out, self.0.0) }).map(SecretBytes)
    }

    pub fn spki(&self) -> Option<Vec<u8>> {
        // SAFETY: the builder and the key are live.
        built(|out| unsafe { sys::EVP_marshal_public_key(out, self.0.0) })
    }

    /// The public key without its algorithm.
    pub fn public_bits(&self) -> Option<Vec<u8>> {
        if let Some(rsa) = self.rsa() {
            // SAFETY: the builder and the key are live.
            return built(|out| unsafe { sys::RSA_marshal_public_key(out, rsa.key) });
        }
        if let Some(ec) = self.ec() {
            // SAFETY: the builder and the key are live, and the key has its public point.
            return built(|out| unsafe {
                let (group, point) =
                    (sys::EC_KEY_get0_group(ec.key), sys::EC_KEY_get0_public_key(ec.key));
                sys::EC_POINT_point2cbb(out, group, point, UNCOMPRESSED, null_mut())
            });
        }
        let (mut bits, mut size) = (vec![0; 32], 32);
        // SAFETY: the key is live, and `size` is the room in `bits`.
        succeeded(unsafe {
            sys::EVP_PKEY_get_raw_public_key(self.0.0, bits.as_mut_ptr(), &mut size)
        })?;
        Some(bits)
    }

    /// The seed of an Ed25519 key.
    pub fn seed(&self) -> Option<Secret> {
        (self.id() == sys::EVP_PKEY_ED25519).then_some(())?;
        let (mut seed, mut size) = (Secret([0; 32]), 32);
        // SAFETY: the key is live, and `size` is the room in `seed`.
        succeeded(unsafe {
            sys::EVP_PKEY_get_raw_private_key(self.0.0, seed.0.as_mut_ptr(), &mut size)
        })?;
        Some(seed)
    }
}
