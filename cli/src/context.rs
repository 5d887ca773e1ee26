//! What every command works with: the home folder, the owner's key, and how to print.

use std::cell::OnceCell;
use std::io::Write;
use std::path::Path;
use std::rc::Rc;

use anyhow::{Result, anyhow};
use donjon_admin::owner_key::{self, Passphrase};
use donjon_admin::{Enclave, Opening};
use donjon_local_files::{Home, Turn, read_text};
use donjon_protocol::crypto::Secret;
use donjon_protocol::encoding::Stored;
use donjon_protocol::identity::Name;
use donjon_session::host_client::HostClient;
use donjon_session::record::Record;
use donjon_session::{Address, Error, Session};
use zeroize::Zeroizing;

use crate::terminal::notice;

const PASSPHRASE_FILE: &str = "DONJON_PASSPHRASE_FILE";

pub struct Context {
    pub home: Home,
    pub json: bool,
    key: Rc<OnceCell<Secret>>,
    is_impatient: bool,
}

impl Context {
    pub fn new(json: bool) -> Result<Self> {
        Ok(Self { home: Home::from_env()?, json, key: Rc::default(), is_impatient: false })
    }

    /// For a step whose report is not the command's result.
    pub fn without_json(&self) -> Self {
        Self { home: self.home.clone(), json: false, key: self.key.clone(), ..*self }
    }

    /// For work under a cluster's lock, which no replica's host may hold up for good.
    pub fn impatient(&self) -> Self {
        Self { home: self.home.clone(), key: self.key.clone(), is_impatient: true, ..*self }
    }

    pub fn owner_key(&self) -> donjon_session::Result<Secret> {
        if let Some(key) = self.key.get() {
            return Ok(key.clone());
        }
        let key = owner_key::load_or_make(&self.home, || {
            let passphrase = match std::env::var_os(PASSPHRASE_FILE) {
                Some(path) => read_passphrase(Path::new(&path)),
                None => prompt(
                    "Passphrase of the owner's key: ",
                    &format!("name its file in {PASSPHRASE_FILE}"),
                ),
            };
            passphrase.map_err(|error| Error::Input(error.to_string()))
        })?;
        Ok(self.key.get_or_init(|| key).clone())
    }

    pub fn enclave(&self, name: &Name) -> Result<Enclave> {
        self.enclave_with(name, Record::require(&self.home, name)?)
    }

    pub fn enclave_with(&self, name: &Name, record: Record) -> Result<Enclave> {
        let enclave = Enclave::new(&self.home, name, record, || self.owner_key())?;
        Ok(if self.is_impatient { enclave.impatient() } else { enclave })
    }

    pub fn host_client(&self, address: &Address) -> Result<HostClient> {
        let host_client = HostClient::connect(address)?;
        Ok(if self.is_impatient { host_client.impatient()? } else { host_client })
    }

    /// Waits until no other command is changing the enclave, and keeps them out from then on.
    pub fn turn(&self, name: &Name) -> Result<Turn> {
        let waiting = || notice(format!("waiting for another command on `{name}` to end"));
        Ok(Turn::take(&self.home, name, waiting)?)
    }

    /// For work that needs no turn, and can be repeated. It waits only if it has failed while
    /// another command was starting or upgrading the enclave, say.
    pub fn repeating<T>(&self, name: &Name, work: impl Fn() -> Result<T>) -> Result<T> {
        let record = || Record::load(&self.home, name).ok().flatten().map(|it| it.to_stored());
        let (was_busy, before) = (Turn::is_taken(&self.home, name), record());
        work().or_else(|error| {
            if !was_busy && !Turn::is_taken(&self.home, name) && record() == before {
                return Err(error);
            }
            let _turn = self.turn(name)?;
            work()
        })
    }

    /// A session for a command that needs no turn.
    pub fn open(&self, name: &Name) -> Result<(Enclave, Session)> {
        self.repeating(name, || {
            let mut enclave = self.enclave(name)?;
            let session = enclave.open(Opening::Never)?;
            Ok((enclave, session))
        })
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

pub fn prompt(question: &str, otherwise: &str) -> Result<Passphrase> {
    let answer = rpassword::prompt_password(question).map(Zeroizing::new);
    answer.map_err(|_| {
        anyhow!("a passphrase is needed, and there is no terminal to ask at; {otherwise}")
    })
}

/// The first line. Its spaces count, as they do for OpenSSL.
pub fn read_passphrase(path: &Path) -> Result<Passphrase> {
    Ok(Zeroizing::new(read_text(path)?.split(['\r', '\n']).next().unwrap_or_default().into()))
}
