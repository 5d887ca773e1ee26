//! The secret behind a coordinator's name, and behind the encryption of what it stores.

use anyhow::{Context as _, Result};
use donjon_local_files::{Home, credential};
use donjon_protocol::crypto::{PublicKey, Secret};
use donjon_protocol::encoding::Stored;
use minicbor::{Decode, Encode};
use zeroize::Zeroizing;

#[derive(Encode, Decode)]
pub struct CoordinatorKey(#[n(0)] Secret);

impl Stored for CoordinatorKey {
    const FORMAT: &'static str = "coordinator key";
}

impl CoordinatorKey {
    pub fn load_or_make(home: &Home) -> Result<Self> {
        let path = home.coordinator_key();
        if !credential::exists(&path) {
            // A new key would open none of the records, and no enclave would accept it.
            anyhow::ensure!(
                donjon_local_files::names_in(&home.coordinator())?.is_empty(),
                "{} is missing; put it back from your backup, or remove {} to begin anew",
                path.display(),
                home.coordinator().display()
            );
            let fresh = Zeroizing::new(Self(Secret::random()).to_stored());
            donjon_local_files::create_once(&path, &fresh)?;
        }
        Self::from_stored(&credential::read(&path)?)
            .with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn public(&self) -> PublicKey {
        self.for_tls().public_key()
    }

    pub(crate) fn for_tls(&self) -> Secret {
        self.0.derive("donjon coordinator tls 1", &())
    }

    pub(crate) fn for_storage(&self) -> Secret {
        self.0.derive("donjon coordinator storage 1", &())
    }
}
