//! The key store's keys and their certificates, as rustls uses them.

use std::fmt;
use std::sync::Arc;

use donjon_keystore::{Keystore, PrivateKey};
use donjon_protocol::encoding::Bytes;
use donjon_protocol::fault::{Fault, FaultKind};
use donjon_protocol::keys::{Hash, KeyType, Scheme};
use donjon_protocol::sites::{Credential, SiteKey};
use donjon_protocol::text::Escaped;
use rustls::SignatureScheme::*;
use rustls::pki_types::CertificateDer;
use rustls::server::{ClientHello, ParsedCertificate, ResolvesServerCert};
use rustls::sign::{CertifiedKey, Signer, SigningKey};
use rustls::{Error, RootCertStore, SignatureAlgorithm, SignatureScheme};

/// What each type of key signs with, in order of preference.
fn methods(key_type: KeyType) -> &'static [(SignatureScheme, SigningMethod)] {
    match key_type {
        KeyType::P256 => &[(ECDSA_NISTP256_SHA256, SigningMethod::Ecdsa(Hash::Sha256))],
        KeyType::P384 => &[(ECDSA_NISTP384_SHA384, SigningMethod::Ecdsa(Hash::Sha384))],
        KeyType::Ed25519 => &[(ED25519, SigningMethod::Ed25519)],
        KeyType::Rsa(_) => &[
            (RSA_PSS_SHA256, SigningMethod::Pss(Hash::Sha256)),
            (RSA_PSS_SHA384, SigningMethod::Pss(Hash::Sha384)),
            (RSA_PSS_SHA512, SigningMethod::Pss(Hash::Sha512)),
            (RSA_PKCS1_SHA256, SigningMethod::Pkcs1(Hash::Sha256)),
            (RSA_PKCS1_SHA384, SigningMethod::Pkcs1(Hash::Sha384)),
            (RSA_PKCS1_SHA512, SigningMethod::Pkcs1(Hash::Sha512)),
        ],
    }
}

#[derive(Clone, Copy, Debug)]
enum SigningMethod {
    Ecdsa(Hash),
    Pss(Hash),
    Pkcs1(Hash),
    Ed25519,
}

#[derive(Clone)]
struct StoredKey(Arc<PrivateKey>);

impl fmt::Debug for StoredKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.key_type().fmt(f)
    }
}

impl SigningKey for StoredKey {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        let methods = methods(self.0.key_type());
        let &(scheme, method) = methods.iter().find(|(scheme, _)| offered.contains(scheme))?;
        Some(Box::new(Signing { key: self.clone(), scheme, method }))
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        match self.0.key_type() {
            KeyType::Rsa(_) => SignatureAlgorithm::RSA,
            KeyType::P256 | KeyType::P384 => SignatureAlgorithm::ECDSA,
            KeyType::Ed25519 => SignatureAlgorithm::ED25519,
        }
    }
}

#[derive(Debug)]
struct Signing {
    key: StoredKey,
    scheme: SignatureScheme,
    method: SigningMethod,
}

impl Signer for Signing {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, Error> {
        let key = &self.key.0;
        let signature = match self.method {
            SigningMethod::Ecdsa(hash) => key.sign(Scheme::EcdsaDer, hash.of(message).as_ref()),
            SigningMethod::Pss(hash) => key.sign(hash.pss(), hash.of(message).as_ref()),
            SigningMethod::Pkcs1(hash) => {
                key.sign(Scheme::RsaPkcs1, &hash.digest_info(hash.of(message).as_ref()))
            }
            SigningMethod::Ed25519 => key.sign(Scheme::Ed25519, message),
        };
        signature.map_err(|fault| Error::General(fault.message))
    }

    fn scheme(&self) -> SignatureScheme {
        self.scheme
    }
}

pub fn load(
    credential: &Credential,
    keystore: &Keystore,
) -> Result<(CertifiedKey, SiteKey), Fault> {
    let (label, source) = (Escaped(&credential.key), Escaped(&credential.source));
    let info = keystore.describe(&credential.key).map_err(|fault| match fault.kind {
        FaultKind::Missing => Fault::missing(format!(
            "there is no key `{label}`; `key` is a label, not a file, from `donjon key gen` or \
             `donjon key import` with --in and this enclave's name"
        )),
        _ => fault,
    })?;
    if !info.usage().sign {
        return Err(Fault::failed(format!("the key `{label}` was made not to sign; name another")));
    }
    let key = keystore.key(&credential.key)?;
    let chain = if credential.chain.is_empty() { &info.chain } else { &credential.chain };
    let leaf = chain.first().ok_or_else(|| {
        Fault::failed(format!(
            "the key `{label}` has no certificate; name a file with `certificate`, or store one \
             with `donjon key cert`"
        ))
    })?;
    if public_key(leaf, format_args!("the certificate in {source}"))? != key.spki() {
        return Err(Fault::failed(format!(
            "the certificate in {source} does not match the key `{label}`; `donjon key csr` makes \
             a request for one that does"
        )));
    }
    let chain = chain.iter().map(|it| it.to_vec().into()).collect();
    let public = SiteKey { public: key.spki().to_vec().into(), generated_inside: info.generated };
    Ok((CertifiedKey::new(chain, Arc::new(StoredKey(key))), public))
}

/// Fails for a certificate that rustls cannot use, which the message calls `name`.
pub fn public_key(certificate: &[u8], name: impl fmt::Display) -> Result<Vec<u8>, Fault> {
    let certificate = CertificateDer::from(certificate);
    let parsed = ParsedCertificate::try_from(&certificate).map_err(|error| {
        Fault::failed(format!(
            "{name} cannot be used: {error}; it must be X.509 version 3, as one with a \
             subjectAltName is"
        ))
    })?;
    Ok(parsed.subject_public_key_info().to_vec())
}

pub fn roots(authorities: &[Bytes]) -> Result<RootCertStore, Fault> {
    let mut roots = RootCertStore::empty();
    for authority in authorities {
        roots.add(authority[..].into()).map_err(|error| {
            Fault::failed(format!("an authority's certificate cannot be used: {error}"))
        })?;
    }
    Ok(roots)
}

/// A site's keys. A client gets the first that it can verify.
#[derive(Debug, Default)]
pub struct SiteCertificates(Vec<Arc<CertifiedKey>>);

impl SiteCertificates {
    /// RSA goes last, since it costs thirty times as much.
    pub fn new(mut all: Vec<CertifiedKey>) -> Self {
        all.sort_by_key(|it| it.key.algorithm() == SignatureAlgorithm::RSA);
        Self(all.into_iter().map(Arc::new).collect())
    }
}

impl ResolvesServerCert for SiteCertificates {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let fits = |it: &&Arc<CertifiedKey>| it.key.choose_scheme(hello.signature_schemes());
        self.0.iter().find(|it| fits(it).is_some()).or(self.0.first()).cloned()
    }
}
