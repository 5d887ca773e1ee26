//! Making, showing and deleting keys.

use std::path::Path;

use anyhow::{Context as _, Result, bail, ensure};
use donjon_keyfiles::{Error, KeyFile, openssh_line, pem, read_key};
use donjon_local_files::read;
use donjon_owner::UsageError;
use donjon_protocol::keys::{KeyInfo, KeyType};
use donjon_session::document::{Document, DocumentBody};
use serde_json::{Value, json};
use zeroize::Zeroizing;

use super::arguments::NewKeyArgs;
use super::{Emitted, SelectedStore};
use crate::commands::system;
use crate::context::{prompt, read_passphrase};
use crate::output::OutputFile;
use crate::terminal::{self, notice};

pub const MAX_FILE: u64 = 1 << 20;

fn origin(key: &KeyInfo) -> &'static str {
    if key.generated { "generated" } else { "imported" }
}

fn describe(key: &KeyInfo) -> Value {
    json!({
        "label": key.label, "type": key.key_type.to_string(), "origin": origin(key),
        "fingerprint": key.fingerprint().to_string(), "id": hex::encode(&*key.id),
        "certificates": key.chain.len(), "pkcs1_decrypt": key.pkcs1_decrypt,
        "sign": key.usage().sign,
        "decrypt": key.usage().decrypt && matches!(key.key_type, KeyType::Rsa(_)),
    })
}

pub fn announce(store: &SelectedStore, key: &KeyInfo, event: &str) -> Result<()> {
    notice(format!("the {} key `{}` in `{}` {event}", key.key_type, key.label, store.name));
    store.context.report(describe(key), "")
}

fn announce_new(store: &SelectedStore, key: &KeyInfo, event: &str) -> Result<()> {
    announce(store, key, event)?;
    // The key has been made, so a failure to give this advice is no error.
    let _ = system::say_if_not_granted(store.context, &store.name, &key.label);
    Ok(())
}

pub fn generate(store: &SelectedStore, new: NewKeyArgs, key_type: KeyType) -> Result<()> {
    let key = store.change(|session| Ok(session.generate_key(new, key_type)?))?;
    announce_new(store, &key, "is generated")
}

pub fn import(
    store: &SelectedStore,
    new: NewKeyArgs,
    path: &Path,
    passin: Option<&Path>,
) -> Result<()> {
    let file = Zeroizing::new(read(path, MAX_FILE)?);
    let given = passin.map(passphrase_in).transpose()?;
    let opened = match read_key(&file, given.as_ref().map(|it| it.as_bytes())) {
        Err(Error::NeedsPassphrase) => {
            let question = terminal::harmless(&format!("Passphrase of {}: ", path.display()));
            read_key(&file, Some(prompt(&question, "name its file with --passin")?.as_bytes()))
        }
        Err(Error::WrongPassphrase)
            if given.as_ref().is_some_and(|it| it.is_empty() || it.trim() != **it) =>
        {
            bail!(
                "{}: wrong passphrase; the first line of its --passin is empty, or has spaces around it, which count",
                path.display()
            )
        }
        opened => opened,
    };
    let KeyFile { material, chain, left_out } =
        opened.with_context(|| path.display().to_string())?;
    let key = store.change(|session| Ok(session.import_key(new, material, chain)?))?;
    note_left_out(path, left_out);
    announce_new(store, &key, "is imported; its file is as it was, and yours to delete")
}

/// OpenSSL's option of this name takes `pass:SECRET`, which an error must not repeat.
fn passphrase_in(path: &Path) -> Result<Zeroizing<String>> {
    let text = path.to_string_lossy();
    let is_source = ["pass:", "file:", "env:", "fd:"].iter().any(|it| text.starts_with(it));
    let fix =
        "--passin takes the bare name of a file that holds the passphrase, or - for standard input";
    ensure!(!is_source || path.exists(), UsageError(fix.into()));
    read_passphrase(path)
}

pub fn note_left_out(path: &Path, count: usize) {
    if count > 0 {
        let path = path.display();
        notice(format!("left out {count} of the certificates in {path}: not of this key's chain"));
    }
}

pub fn list(store: &SelectedStore) -> Result<()> {
    let keys = store.session()?.keys()?;
    let heading = ["LABEL", "TYPE", "ORIGIN", "CERTIFICATES", "SHA-256"].map(String::from);
    let rows = keys.iter().map(|key| {
        [
            key.label.clone(),
            key.key_type.to_string(),
            origin(key).into(),
            key.chain.len().to_string(),
            key.fingerprint().to_string()[..16].into(),
        ]
    });
    let rows: Vec<_> = (!keys.is_empty()).then_some(heading).into_iter().chain(rows).collect();
    store.context.report(keys.iter().map(describe).collect(), terminal::table(&rows))
}

pub fn public(store: &SelectedStore, label: &str, ssh: bool, out: Option<&Path>) -> Result<()> {
    let key = store.session()?.key_info(label)?;
    let text = if ssh { openssh_line(&key)? + "\n" } else { pem("PUBLIC KEY", &key.spki) };
    store.emit("public_key", Emitted::Text(&text), out)
}

pub fn attest(store: &SelectedStore, label: &str, out: &Path) -> Result<()> {
    let (file, mut session) = (OutputFile::open(out)?, store.session()?);
    let body = DocumentBody::Key(session.attest_key(label)?);
    file.write(Document { evidence: session.evidence().clone(), body }.to_json())?;
    let event = format!("says that it generated `{label}`");
    store.context.announce(&store.name, &event, &session)
}

pub fn delete(store: &SelectedStore, label: &str, force: bool) -> Result<()> {
    if !force && terminal::can_ask() {
        terminal::confirm(&format!("Delete the key `{label}` from `{}`, for good?", store.name))?;
    }
    announce(store, &store.change(|session| Ok(session.delete_key(label)?))?, "is deleted")
}
