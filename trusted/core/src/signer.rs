//! This boot's signing key, which the evidence vouches for.

use donjon_platforms::LockedSecret;
use donjon_protocol::crypto::{Digest, Nonce, PublicKey, Secret, Signed, Statement};
use donjon_protocol::fault::Fault;
use donjon_protocol::receipt::{Action, Claim, Receipt, Subject};

pub struct BootSigner {
    key: LockedSecret,
    pub public: PublicKey,
}

impl BootSigner {
    pub fn generate() -> Result<Self, Fault> {
        let key = LockedSecret::new(Secret::random())?;
        Ok(Self { public: key.public_key(), key })
    }

    /// It also names this boot to a coordinator.
    pub fn key(&self) -> &Secret {
        &self.key
    }

    pub fn sign<T: Statement>(&self, statement: &T) -> Signed<T> {
        self.key.sign(statement)
    }

    pub fn receipt(&self, action: Action, subjects: Vec<(Subject, Digest)>) -> Receipt {
        let (salts, commitments) = subjects
            .into_iter()
            .map(|(subject, digest)| {
                let salt = Nonce::random();
                ((subject, salt), (subject, subject.commit(&salt, &digest)))
            })
            .unzip();
        // A run has a fresh enclave to itself.
        let stateful = action == Action::Call;
        Receipt {
            claim: self.sign(&Claim { action, commitments, stateful }),
            salts,
            modules: Default::default(),
        }
    }
}
