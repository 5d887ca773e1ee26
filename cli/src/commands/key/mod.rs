//! `donjon key`: private keys that stay inside an enclave.

mod arguments;
mod certificates;
mod keeping;
mod using;

use std::io::{IsTerminal, Write};
use std::path::Path;

use anyhow::{Context as _, Result, ensure};
pub use arguments::KeyArgs;
use arguments::{DEFAULT_STORE, KeyCommand};
use base64::prelude::{BASE64_STANDARD, Engine};
use donjon_admin::Opening;
use donjon_admin::cluster::any_replica;
use donjon_protocol::crypto::Digest;
use donjon_protocol::identity::{Kind, Name};
use donjon_protocol::keys::{KeyInfo, KeyRef, KeyRequest, Scheme};
use donjon_session::record::Record;
use donjon_session::{Caller, Session};
use serde_json::json;

use crate::context::Context;
use crate::output::{OutputFile, is_private_key, spare_private_key};
use donjon_owner::{lifecycle, membership};

pub fn run(context: &Context, arguments: KeyArgs) -> Result<()> {
    let store = &SelectedStore { context, name: arguments.store };
    match arguments.command {
        KeyCommand::Gen { new, key_type } => keeping::generate(store, new, key_type),
        KeyCommand::Import { new, file, passin } => {
            keeping::import(store, new, &file, passin.as_deref())
        }
        KeyCommand::List => keeping::list(store),
        KeyCommand::Pub { label, ssh, out } => keeping::public(store, &label, ssh, out.as_deref()),
        KeyCommand::Attest { label, out } => keeping::attest(store, &label, &out),
        KeyCommand::Delete { label, force } => keeping::delete(store, &label, force),
        KeyCommand::Csr { label, dns, out } => {
            certificates::request(store, &label, dns, out.as_deref())
        }
        KeyCommand::Cert { label, file: Some(file) } => certificates::keep(store, &label, &file),
        KeyCommand::Cert { label, file: None } => certificates::show(store, &label),
        KeyCommand::Sign(sign) => using::sign(store, sign),
        KeyCommand::Decrypt(decrypt) => using::decrypt(store, decrypt),
    }
}

/// The store that `--in` names. It is opened only after a command has checked its own input.
struct SelectedStore<'a> {
    context: &'a Context,
    name: Name,
}

impl SelectedStore<'_> {
    /// Gives the caller whose token to use, or `None` if the owner's key is to be used.
    fn prepare(&self) -> Result<Option<Caller>> {
        let Self { context, name } = self;
        // A user who can read a token of the system's store has nothing else to set up.
        if Record::load(&context.home, name)?.is_none_or(|record| record.token.is_some())
            && let Ok(caller) = Caller::find(name)
        {
            return Ok(Some(caller));
        }
        if name.as_str() == DEFAULT_STORE {
            lifecycle::start_default(context, Kind::Keys, name)?;
        }
        Ok(None)
    }

    fn session(&self) -> Result<Session> {
        if let Some(caller) = self.prepare()? {
            return Ok(caller.connect()?);
        }
        self.context.repeating(&self.name, || Ok(any_replica(&self.context.owner, &self.name)?))
    }

    /// For work that changes the store. The owner records the change, to notice if the host undoes
    /// it.
    fn change<T>(&self, work: impl FnOnce(&mut Session) -> Result<T>) -> Result<T> {
        if let Some(caller) = self.prepare()? {
            let done = work(&mut caller.connect()?);
            if Record::load(&self.context.home, &self.name)?.is_some() {
                return done;
            }
            let owner = "was installed from another DONJON_HOME, so its group's token was used";
            return done.with_context(|| format!("`{}` {owner}", self.name));
        }
        membership::changing(self.context, &self.name, |context, name| {
            let mut enclave = context.enclave(name)?;
            let mut session = enclave.open(Opening::Never)?;
            let result = work(&mut session)?;
            match enclave.confirm(&mut session, false) {
                Err(error) if !error.is_interruption() => Err(error.into()),
                _ => Ok(result),
            }
        })
    }

    /// Writes a result to `out` or prints it. In JSON, it is the field `name`.
    fn emit(&self, name: &str, result: Emitted, out: Option<&Path>) -> Result<()> {
        let bytes = match result {
            Emitted::Text(text) => text.as_bytes(),
            Emitted::Bytes(bytes) | Emitted::Secret(bytes) => bytes,
        };
        match (out, result) {
            (Some(path), Emitted::Secret(_)) => {
                // A script may unwrap the same key at each boot.
                if !is_private_key(bytes) {
                    spare_private_key(path)?;
                }
                return OutputFile::for_secret(path)?.write(bytes);
            }
            (Some(path), _) => return OutputFile::for_public(path)?.write(bytes),
            (None, _) => {}
        }
        if self.context.json {
            let value = match result {
                Emitted::Text(text) => json!(text),
                _ => json!({ "$bytes": BASE64_STANDARD.encode(bytes) }),
            };
            return self.context.report(json!({ name: value }), "");
        }
        let mut stdout = std::io::stdout().lock();
        let is_plain = || str::from_utf8(bytes).is_ok_and(|it| crate::terminal::harmless(it) == it);
        ensure!(
            !stdout.is_terminal() || is_plain(),
            "the {name} is not text; save it with --out FILE, or see it with --json"
        );
        Ok(stdout.write_all(bytes).and_then(|()| stdout.flush())?)
    }
}

/// Looks up the key that `request` is for. A caller cannot see a key that it may not use, so if
/// none is found the request is sent anyway: its error tells a refusal from a wrong label.
fn key_for(
    session: &mut Session,
    label: &str,
    request: impl FnOnce(KeyRef) -> KeyRequest,
) -> Result<KeyInfo> {
    if let Some(key) = session.find_key(label)? {
        return Ok(key);
    }
    // No key has this fingerprint, so nothing can come of it.
    session.key(request(KeyRef { label: label.into(), fingerprint: Some(Digest::default()) }))?;
    Ok(session.key_info(label)?)
}

fn signing_key(session: &mut Session, label: &str) -> Result<KeyInfo> {
    let input = Vec::new().into();
    key_for(session, label, |key| KeyRequest::Sign { key, scheme: Scheme::Ecdsa, input })
}

#[derive(Clone, Copy)]
enum Emitted<'a> {
    Text(&'a str),
    Bytes(&'a [u8]),
    Secret(&'a [u8]),
}
