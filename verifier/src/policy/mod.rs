//! What the owner will accept of genuine evidence.

mod appraise;
mod parse;

use std::fmt;

use donjon_protocol::crypto::PublicKey;
use donjon_protocol::evidence::CpuSvn;
pub use parse::PolicyError;

use crate::Collateral;
use crate::claims::{Claims, TDX_REGISTERS};

const UP_TO_DATE: &str = "UpToDate";

/// Which of Intel's two sets of ratings is fetched.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TcbUpdate {
    /// Rates a platform by every flaw that has been made public.
    #[default]
    Early,
    /// Leaves out the flaws of up to twelve months, to give hosts time to patch.
    Standard,
}

impl fmt::Display for TcbUpdate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Early => "early",
            Self::Standard => "standard",
        })
    }
}

/// The default accepts any measurement on a genuine, up-to-date platform that is not in debug mode.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    /// Empty if the measurement is not judged. The same goes for `registers` and `machines`. A
    /// policy file cannot give an empty list.
    measurements: Vec<Vec<u8>>,
    /// Set by [`Policy::expecting`], after which no line of the file can change the measurement.
    measurement_is_fixed: bool,
    registers: [Vec<Vec<u8>>; TDX_REGISTERS.len()],
    machines: Vec<Vec<u8>>,
    service_tds: Vec<Vec<u8>>,
    /// Accepted beside `UpToDate`.
    tcb_statuses: Vec<String>,
    tcb_update: TcbUpdate,
    min_tcb_evaluation: u32,
    /// Set by [`Policy::having_seen`].
    seen_tcb_evaluation: u32,
    advisories: Option<Vec<String>>,
    allow_debug: bool,
    sgx_min_state_cpusvn: Option<CpuSvn>,
    snp_vmpl: u32,
    snp_min_tcb: Vec<(&'static str, u8)>,
    /// Without it, a verdict only notes a missing list. See [`Policy::takes_attached`].
    snp_require_crl: Option<bool>,
    test_roots: Vec<Vec<u8>>,
    simulated_hosts: Vec<PublicKey>,
}

impl Policy {
    /// The accepted measurements. Empty when the measurement is not judged.
    pub fn measurements(&self) -> &[Vec<u8>] {
        &self.measurements
    }

    /// The same policy, for this measurement alone.
    #[must_use]
    pub fn expecting(&self, measurement: &[u8]) -> Self {
        Self {
            measurements: vec![measurement.to_vec()],
            measurement_is_fixed: true,
            ..self.clone()
        }
    }

    pub fn tcb_update(&self) -> TcbUpdate {
        self.tcb_update
    }

    /// Whether collateral will do that came with the evidence. The host chose that, and could
    /// hide a revocation by leaving AMD's list out.
    pub fn takes_attached(&self, collateral: &Collateral) -> bool {
        !collateral.lacks_revocation_list() || self.snp_require_crl == Some(false)
    }

    /// The same policy, for a machine that has seen this `tcbEvaluationDataNumber`.
    #[must_use]
    pub fn having_seen(self, seen_tcb_evaluation: u32) -> Self {
        Self { seen_tcb_evaluation, ..self }
    }

    /// The same policy, less the lines that accept an enclave which nothing protects.
    #[must_use]
    pub fn demanding_protection(self) -> Self {
        Self { allow_debug: false, test_roots: Vec::new(), ..self }
    }

    /// The same policy, less the registers of a Donjon enclave that are judged with what its owner
    /// expects: the measurement, and on TDX also RTMR0 and RTMR3.
    pub(crate) fn for_enclave(&self, claims: &Claims) -> Self {
        let mut policy = self.expecting(&claims.measurement);
        if claims.tdx.is_some() {
            [0, 3].into_iter().for_each(|index| policy.registers[index].clear());
        }
        policy
    }

    /// The measurements that can be an MRTD. That of an enclave on TDX is twice as long.
    pub(crate) fn mrtds(&self) -> Vec<Vec<u8>> {
        self.measurements.iter().filter(|it| it.len() == 48).cloned().collect()
    }

    pub(crate) fn rtmr(&self, index: usize) -> &[Vec<u8>] {
        &self.registers[index]
    }

    pub(crate) fn has_snp_minimum(&self) -> bool {
        !self.snp_min_tcb.is_empty()
    }

    /// The keys of the hosts whose simulated evidence is accepted.
    pub fn simulated_hosts(&self) -> &[PublicKey] {
        &self.simulated_hosts
    }

    /// Whether it asks for something that only hardware can show.
    pub(crate) fn names_hardware(&self) -> bool {
        !self.machines.is_empty() || self.registers.iter().any(|values| !values.is_empty())
    }

    pub(crate) fn sgx_min_state_cpusvn(&self) -> Option<CpuSvn> {
        self.sgx_min_state_cpusvn
    }

    pub(crate) fn test_roots(&self) -> &[Vec<u8>] {
        &self.test_roots
    }
}
