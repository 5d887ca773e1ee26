//! The requests of `donjon_key.erl`, and its view of a key.

use donjon_protocol::crypto::Digest;
use donjon_protocol::encoding::Bytes;
use donjon_protocol::keys::{Hash, KeyInfo, KeyRef, KeyRequest, Padding, Public, Scheme};
use donjon_protocol::value::Value;

pub fn request(term: &Value) -> Option<KeyRequest> {
    Some(match record(term)? {
        ("describe", [Value::Text(label)]) => KeyRequest::Describe(label.clone()),
        ("generate", [Value::Text(label), Value::Atom(kind)]) => {
            KeyRequest::Generate(label.as_str().into(), kind.parse().ok()?)
        }
        ("delete", [key]) => KeyRequest::Delete(reference(key)?),
        ("sign", [key, how, input]) => {
            let (scheme, input) = signing(how, bytes(input)?)?;
            KeyRequest::Sign { key: reference(key)?, scheme, input }
        }
        ("decrypt", [key, how, ciphertext]) => KeyRequest::Decrypt {
            key: reference(key)?,
            padding: padding(how)?,
            ciphertext: bytes(ciphertext)?,
        },
        _ => return None,
    })
}

/// `{Fingerprint, Public, Certificates}`.
pub fn describe(key: KeyInfo) -> Value {
    let binary = |bytes: Bytes| Value::Bytes(bytes.into());
    let fingerprint = Value::Bytes(key.fingerprint().0.into());
    let public = Value::Tuple(match key.public {
        Public::Rsa { modulus, exponent } => {
            vec![Value::Atom("rsa".into()), binary(modulus), binary(exponent)]
        }
        Public::Point(point) => vec![Value::Atom(key.key_type.to_string()), binary(point)],
    });
    let chain = Value::List(key.chain.into_iter().map(binary).collect());
    Value::Tuple(vec![fingerprint, public, chain])
}

fn signing(how: &Value, input: Bytes) -> Option<(Scheme, Bytes)> {
    let of_digest = |name| hash(name).filter(|hash| hash.size() == input.len());
    let scheme = match record(how)? {
        ("pkcs1", [name]) => {
            return Some((Scheme::RsaPkcs1, of_digest(name)?.digest_info(&input).into()));
        }
        ("pss", [name, mask, Value::Integer(salt)]) => Scheme::RsaPss {
            hash: of_digest(name)?,
            mask: hash(mask)?,
            salt: (*salt).try_into().ok()?,
        },
        ("ecdsa", []) => Scheme::EcdsaDer,
        ("ed25519", []) => Scheme::Ed25519,
        _ => return None,
    };
    Some((scheme, input))
}

fn padding(how: &Value) -> Option<Padding> {
    match record(how)? {
        ("oaep", [name, mask, label]) => {
            Some(Padding::Oaep { hash: hash(name)?, mask: hash(mask)?, label: bytes(label)? })
        }
        ("pkcs1", []) => Some(Padding::Pkcs1),
        _ => None,
    }
}

fn reference(key: &Value) -> Option<KeyRef> {
    let ("key", [Value::Text(label), fingerprint]) = record(key)? else { return None };
    let fingerprint = Digest(bytes(fingerprint)?[..].try_into().ok()?);
    Some(KeyRef { label: label.clone(), fingerprint: Some(fingerprint) })
}

fn hash(name: &Value) -> Option<Hash> {
    let Value::Atom(name) = name else { return None };
    Some(match name.as_str() {
        "sha" => Hash::Sha1,
        "sha224" => Hash::Sha224,
        "sha256" => Hash::Sha256,
        "sha384" => Hash::Sha384,
        "sha512" => Hash::Sha512,
        _ => return None,
    })
}

fn record(term: &Value) -> Option<(&str, &[Value])> {
    let Value::Tuple(elements) = term else { return None };
    let (Value::Atom(name), fields) = elements.split_first()? else { return None };
    Some((name, fields))
}

fn bytes(binary: &Value) -> Option<Bytes> {
    match binary {
        Value::Bytes(bytes) => Some(bytes.clone().into()),
        Value::Text(text) => Some(text.clone().into_bytes().into()),
        _ => None,
    }
}
