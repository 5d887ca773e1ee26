//! Signing and decrypting files.

use std::fs::File;
use std::io::Read;

use anyhow::{Result, bail, ensure};
use aws_lc_rs::digest;
use donjon_local_files::{At, read};
use donjon_owner::UsageError;
use donjon_protocol::keys::{Hash, KeyType, Padding};

use super::arguments::{Decrypt, Sign};
use super::{Emitted, SelectedStore, signing_key};
use crate::output::keep_apart;

/// Ed25519 signs a whole message, so that has to go to the enclave.
const MAX_MESSAGE: u64 = 32 << 20;
const MAX_CIPHERTEXT: u64 = 64 << 10;

pub fn sign(store: &SelectedStore, sign: Sign) -> Result<()> {
    keep_apart(sign.out.as_deref(), [&sign.file])?;
    let mut file = File::open(&sign.file).at("read", &sign.file)?;
    let mut session = store.session()?;
    let key = signing_key(&mut session, &sign.label)?;
    let signature = match key.key_type {
        KeyType::P256 | KeyType::P384 | KeyType::Ed25519 if sign.pss => {
            bail!(UsageError(format!("--pss is for RSA, and `{}` is {}", key.label, key.key_type)))
        }
        KeyType::Ed25519 if sign.hash.is_some() => {
            bail!(UsageError("Ed25519 has a hash of its own; leave --hash out".into()))
        }
        KeyType::Ed25519 => {
            let mut message = Vec::new();
            file.take(MAX_MESSAGE + 1).read_to_end(&mut message).at("read", &sign.file)?;
            ensure!(
                message.len() as u64 <= MAX_MESSAGE,
                "Ed25519 signs files of up to 32M; sign a file of its checksum, or use an ECDSA key"
            );
            session.sign_message(&key, &message)?
        }
        _ => {
            let hash = sign.hash.unwrap_or(Hash::Sha256);
            let (mut hasher, mut buffer) =
                (digest::Context::new(hash.algorithm()), vec![0; 64 << 10]);
            while let length @ 1.. = file.read(&mut buffer).at("read", &sign.file)? {
                hasher.update(&buffer[..length]);
            }
            if sign.pss {
                session.sign(key.reference(), hash.pss(), hasher.finish().as_ref())?
            } else {
                session.sign_digest(&key, hash, hasher.finish().as_ref())?
            }
        }
    };
    store.emit("signature", Emitted::Bytes(&signature), sign.out.as_deref())
}

pub fn decrypt(store: &SelectedStore, decrypt: Decrypt) -> Result<()> {
    let Decrypt { label, file, out, hash, pkcs1 } = decrypt;
    keep_apart(out.as_deref(), [&file])?;
    let ciphertext = read(&file, MAX_CIPHERTEXT)?;
    let oaep = Padding::Oaep { hash, mask: hash, label: Vec::new().into() };
    let padding = if pkcs1 { Padding::Pkcs1 } else { oaep };
    let plaintext = store.session()?.decrypt(label.as_str(), padding, &ciphertext)?;
    store.emit("plaintext", Emitted::Secret(&plaintext), out.as_deref())
}
