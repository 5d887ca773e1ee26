//! What the enclave proves about itself, and what it signs.

use std::sync::OnceLock;

use donjon_protocol::crypto::{Signed, Statement};
use donjon_protocol::encoding::encode;
use donjon_protocol::evidence::{Attestation, Binding, CpuSvn, report_data};
use donjon_protocol::fault::Fault;
use donjon_protocol::identity::Identity;

use crate::host::HostCalls;
use crate::signer::BootSigner;

pub struct Attester {
    identity: &'static Identity,
    host: &'static HostCalls,
    pub(crate) signer: BootSigner,
    /// Set before any evidence is made, or never.
    lowest_cpusvn: OnceLock<CpuSvn>,
}

impl Attester {
    pub(crate) fn new(
        identity: &'static Identity,
        host: &'static HostCalls,
    ) -> Result<Self, Fault> {
        Ok(Self { identity, host, signer: BootSigner::generate()?, lowest_cpusvn: OnceLock::new() })
    }

    /// Evidence for the connection that `binding` was derived from. It can take milliseconds.
    pub fn attest(&self, binding: &Binding) -> Result<Attestation, Fault> {
        let (identity, key) = (self.identity.clone(), self.signer.public);
        let lowest_cpusvn = self.lowest_cpusvn();
        let data = report_data(binding, &key, &identity, lowest_cpusvn);
        let evidence = self.host.platform.evidence(&self.host.launcher, &data)?;
        Ok(Attestation { evidence, identity, key, lowest_cpusvn })
    }

    /// See [`Attestation::lowest_cpusvn`]. While there is one, nothing in the state may run as
    /// code unless the pin covers it: forged code could make evidence that leaves this out.
    pub fn lowest_cpusvn(&self) -> Option<CpuSvn> {
        self.lowest_cpusvn.get().copied()
    }

    pub(crate) fn set_lowest_cpusvn(&self, cpusvn: CpuSvn) {
        self.lowest_cpusvn.get_or_init(|| cpusvn);
    }

    /// Evidence that a workload asks for, encoded as a saved document holds it. The binding is a
    /// hash of `data`, so a workload cannot choose the binding of a session.
    pub(crate) fn evidence_for(&self, data: &[u8]) -> Result<Vec<u8>, Fault> {
        let binding = Binding::of_statement(data);
        Ok(encode(&(self.attest(&binding)?, binding)))
    }

    /// Signs with the key that the evidence vouches for.
    pub fn sign<T: Statement>(&self, statement: &T) -> Signed<T> {
        self.signer.sign(statement)
    }
}
