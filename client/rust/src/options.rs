//! As whom a [`Client`] connects, where, and what evidence it accepts.

use std::path::PathBuf;
use std::time::Duration;

use donjon_admin::Enclave;
use donjon_admin::owner_key::{self, Passphrase};
use donjon_local_files::{Home, MAX_TEXT};
use donjon_protocol::crypto::PublicKey;
use donjon_protocol::identity::Name;
use donjon_session::record::{Location, Record, Trust};
use donjon_session::{Caller, Error, Result};
use zeroize::Zeroizing;

use crate::Client;
use crate::client::ClientRole;

/// An option that is not set keeps the value that `donjon start` or `donjon connect` saved in
/// `DONJON_HOME`.
#[must_use]
pub struct Options {
    connect_as: ConnectAs,
    address: Option<String>,
    policy: Option<PathBuf>,
    simulated_host: Option<PublicKey>,
    passphrase: Option<Passphrase>,
    timeout: Option<Duration>,
}

enum ConnectAs {
    Caller(String),
    Bearer(Zeroizing<String>),
    Owner(String),
}

impl Options {
    /// With the token that this machine has for `name`. The owner's key is never read.
    pub fn as_caller(name: &str) -> Self {
        Self::new(ConnectAs::Caller(name.into()))
    }

    /// With the text of a token from `donjon grant`, which names its enclave.
    pub fn with_token(token: &str) -> Self {
        Self::new(ConnectAs::Bearer(Zeroizing::new(token.into())))
    }

    /// With the owner's key in `DONJON_HOME`.
    pub fn as_owner(name: &str) -> Self {
        Self::new(ConnectAs::Owner(name.into()))
    }

    fn new(connect_as: ConnectAs) -> Self {
        let (address, policy, simulated_host, passphrase, timeout) = Default::default();
        Self { connect_as, address, policy, simulated_host, passphrase, timeout }
    }

    /// `HOST:PORT`, or the absolute path of a socket.
    pub fn at(self, address: &str) -> Self {
        Self { address: Some(address.into()), ..self }
    }

    /// A policy file, in the format that `--policy` takes.
    pub fn policy(self, file: impl Into<PathBuf>) -> Self {
        Self { policy: Some(file.into()), ..self }
    }

    /// Accepts simulated evidence from the host with this key (`donjon whoami --host`).
    pub fn trust_simulated(self, host: PublicKey) -> Self {
        Self { simulated_host: Some(host), ..self }
    }

    /// The passphrase of the owner's key, if it has one.
    pub fn passphrase(self, passphrase: &str) -> Self {
        Self { passphrase: Some(Zeroizing::new(passphrase.into())), ..self }
    }

    /// How long a call waits for its answer. Without this it waits as long as the enclave lives.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Returns once the enclave's evidence has been accepted.
    pub fn connect(&self) -> Result<Client> {
        let role = match &self.connect_as {
            ConnectAs::Caller(name) => self.caller(Caller::find(&parse(name)?)?),
            ConnectAs::Bearer(token) => self.caller(Caller::with_token(token)?),
            ConnectAs::Owner(name) => self.owner(&parse(name)?),
        };
        Client::new(role?, self.timeout)
    }

    fn caller(&self, caller: Caller) -> Result<ClientRole> {
        let trust = self.trust_on_top_of(Trust::default())?;
        Ok(ClientRole::Caller(self.address.iter().fold(caller.trusting(trust), |it, at| it.at(at))))
    }

    fn owner(&self, name: &Name) -> Result<ClientRole> {
        let home = Home::from_env()?;
        let mut record = Record::require(&home, name)?;
        if self.address.is_some() || self.policy.is_some() || self.simulated_host.is_some() {
            // A record with a superseded bundle is saved again after connecting, which would make
            // these options permanent.
            record.superseded = None;
        }
        record.trust = self.trust_on_top_of(record.trust)?;
        record.place = self.address.clone().map_or(record.place, Location::Connected);
        let passphrase = || {
            let missing = || Error::Input("the owner's key needs its passphrase; give it".into());
            self.passphrase.clone().ok_or_else(missing)
        };
        let mut enclave =
            Enclave::new(&home, name, record, || owner_key::load_or_make(&home, passphrase))?;
        enclave.switchless = Caller::is_switchless_wanted();
        Ok(ClientRole::Owner(home, enclave))
    }

    fn trust_on_top_of(&self, earlier: Trust) -> Result<Trust> {
        let mut trust =
            Trust { simulated_host: self.simulated_host.or(earlier.simulated_host), ..earlier };
        if let Some(path) = &self.policy {
            trust.policy = Some(donjon_local_files::read(path, MAX_TEXT)?.into());
        }
        Ok(trust)
    }
}

fn parse(name: &str) -> Result<Name> {
    name.parse().map_err(|error| Error::Input(format!("the enclave's name: {error}")))
}
