//! Evidence that a workload asks for, about data of its choosing.

use donjon_protocol::encoding::encode;
use donjon_protocol::evidence::{Attestation, Binding, report_data};
use donjon_protocol::fault::Fault;

use crate::Enclave;

impl Enclave {
    /// Fresh evidence, encoded as a saved document holds it. The binding is a hash of `data`, so a
    /// workload cannot choose one that a session has.
    pub fn evidence_for(&self, data: &[u8]) -> Result<Vec<u8>, Fault> {
        let (binding, key) = (Binding::of_statement(data), self.signer.public);
        let report = report_data(&binding, &key, &self.identity);
        let evidence = self.platform.evidence(&self.host, &report)?;
        Ok(encode(&(Attestation { evidence, identity: self.identity.clone(), key }, binding)))
    }
}
