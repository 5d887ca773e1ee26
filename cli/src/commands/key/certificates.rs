//! Asking for a key's certificate, and keeping it.

use std::cell::{Cell, RefCell};
use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use donjon_keyfiles::{order_chain, pem, public_bits, read_certificates};
use donjon_local_files::read;
use donjon_protocol::keys::{Hash, KeyInfo, KeyRequest, KeyType};
use donjon_session::Session;
use rcgen::{CertificateParams, DistinguishedName, DnType, SignatureAlgorithm};

use super::keeping::{MAX_FILE, announce, note_left_out};
use super::{Emitted, SelectedStore, key_for, signing_key};

/// X.509's limit. A longer name is among the alternative names only.
const MAX_COMMON_NAME: usize = 64;

struct EnclaveSigner<'a> {
    session: RefCell<Session>,
    key: &'a KeyInfo,
    bits: &'a [u8],
    /// Why signing failed, which rcgen's own error cannot carry.
    failure: Cell<Option<donjon_session::Error>>,
}

impl rcgen::PublicKeyData for EnclaveSigner<'_> {
    fn der_bytes(&self) -> &[u8] {
        self.bits
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        match self.key.key_type {
            KeyType::Rsa(_) => &rcgen::PKCS_RSA_SHA256,
            KeyType::P256 => &rcgen::PKCS_ECDSA_P256_SHA256,
            KeyType::P384 => &rcgen::PKCS_ECDSA_P384_SHA384,
            KeyType::Ed25519 => &rcgen::PKCS_ED25519,
        }
    }
}

impl rcgen::SigningKey for EnclaveSigner<'_> {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rcgen::Error> {
        let mut session = self.session.borrow_mut();
        let signature = match self.key.key_type {
            KeyType::P384 => {
                session.sign_digest(self.key, Hash::Sha384, Hash::Sha384.of(message).as_ref())
            }
            _ => session.sign_message(self.key, message),
        };
        signature.map_err(|error| {
            self.failure.set(Some(error));
            rcgen::Error::RemoteKeyError
        })
    }
}

pub fn request(
    store: &SelectedStore,
    label: &str,
    mut names: Vec<String>,
    out: Option<&Path>,
) -> Result<()> {
    let mut seen = std::collections::HashSet::new();
    names.retain(|name| seen.insert(name.clone()));
    let mut params = CertificateParams::new(names.clone())?;
    params.distinguished_name = DistinguishedName::new();
    let is_host = |name: &&String| name.parse::<std::net::IpAddr>().is_err();
    if let Some(name) = names.iter().filter(is_host).find(|name| name.len() <= MAX_COMMON_NAME) {
        params.distinguished_name.push(DnType::CommonName, name);
    }
    let mut session = store.session()?;
    let key = &signing_key(&mut session, label)?;
    let signer = EnclaveSigner {
        session: session.into(),
        key,
        bits: public_bits(&key.spki)?,
        failure: Cell::default(),
    };
    let request = params.serialize_request(&signer);
    signer.failure.take().map_or(Ok(()), Err)?;
    store.emit("request", Emitted::Text(&pem("CERTIFICATE REQUEST", request?.der())), out)
}

pub fn keep(store: &SelectedStore, label: &str, path: &Path) -> Result<()> {
    let name = || path.display().to_string();
    let certificates = read_certificates(&read(path, MAX_FILE)?).with_context(name)?;
    let count = certificates.len();
    let key = store.change(|session| {
        let key = key_for(session, label, |key| KeyRequest::Certify(key, Vec::new()))?;
        let chain = order_chain(certificates, &key.spki).with_context(name)?;
        Ok(session.certify_key(key.reference(), chain)?)
    })?;
    note_left_out(path, count - key.chain.len());
    announce(store, &key, &format!("has a chain of {}", key.chain.len()))
}

pub fn show(store: &SelectedStore, label: &str) -> Result<()> {
    let chain = store.session()?.key_info(label)?.chain;
    ensure!(
        !chain.is_empty(),
        "`{label}` has no certificate; `donjon key cert LABEL FILE` gives it one"
    );
    let text: String = chain.iter().map(|der| pem("CERTIFICATE", der)).collect();
    store.emit("chain", Emitted::Text(&text), None)
}
