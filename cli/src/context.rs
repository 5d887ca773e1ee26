//! What every command works with: the owner, and how to print.

use std::io::Write;
use std::ops::Deref;
use std::path::Path;

use anyhow::{Result, anyhow};
use donjon_admin::owner_key::Passphrase;
use donjon_local_files::{Home, read_text};
use donjon_owner::{Console, Owner};
use donjon_protocol::identity::Name;
use donjon_verifier::Attested;
use zeroize::Zeroizing;

use crate::report;
use crate::terminal::{self, notice};

const PASSPHRASE_FILE: &str = "DONJON_PASSPHRASE_FILE";

pub struct Context {
    pub owner: Owner,
    pub json: bool,
}

impl Deref for Context {
    type Target = Owner;

    fn deref(&self) -> &Owner {
        &self.owner
    }
}

impl Context {
    pub fn new(json: bool) -> Result<Self> {
        // Unlike its path, this still works after a package upgrade has replaced the file.
        let launcher = "/proc/self/exe".into();
        Ok(Self { owner: Owner::new(Home::from_env()?, launcher, TerminalConsole { json }), json })
    }

    /// Prints a result in the form that was asked for.
    pub fn report(&self, json: serde_json::Value, text: impl AsRef<str>) -> Result<()> {
        let mut out = std::io::stdout().lock();
        match text.as_ref() {
            _ if self.json => writeln!(out, "{json}")?,
            "" => {}
            text => writeln!(out, "{text}")?,
        }
        Ok(())
    }
}

struct TerminalConsole {
    json: bool,
}

impl Console for TerminalConsole {
    fn notice(&self, text: &str) {
        notice(text);
    }

    fn announce(
        &self,
        name: &Name,
        event: &str,
        attested: &Attested,
        is_result: bool,
    ) -> Result<()> {
        let summary = terminal::summary(&attested.identity, terminal::kind_of(attested));
        notice(format!("{name} {event}: {summary}"));
        if attested.proof.kind().is_hardware() {
            attested.notes.iter().for_each(notice);
        }
        if self.json && is_result {
            writeln!(std::io::stdout(), "{}", report::describe(attested).0)?;
        }
        Ok(())
    }

    fn progress(&self, what: &'static str) -> Box<dyn FnMut(u64, u64)> {
        Box::new(terminal::progress(what))
    }

    fn while_waiting(&self, what: &(dyn Fn() -> String + Sync), work: &mut dyn FnMut()) {
        terminal::while_waiting_for(what, work);
    }

    fn can_ask(&self) -> bool {
        terminal::can_ask()
    }

    fn confirm(&self, question: &str) -> Result<()> {
        terminal::confirm(question)
    }

    fn passphrase(&self) -> Result<Passphrase> {
        match std::env::var_os(PASSPHRASE_FILE) {
            Some(path) => read_passphrase(Path::new(&path)),
            None => prompt(
                "Passphrase of the owner's key: ",
                &format!("name its file in {PASSPHRASE_FILE}"),
            ),
        }
    }
}

pub fn prompt(question: &str, otherwise: &str) -> Result<Passphrase> {
    let answer = rpassword::prompt_password(question).map(Zeroizing::new);
    answer.map_err(|_| {
        anyhow!("a passphrase is needed, and there is no terminal to ask at; {otherwise}")
    })
}

/// The file's first line. Spaces in it are part of the passphrase, as they are for OpenSSL.
pub fn read_passphrase(path: &Path) -> Result<Passphrase> {
    Ok(Zeroizing::new(read_text(path)?.split(['\r', '\n']).next().unwrap_or_default().into()))
}
