//! The kinds of evidence, and what each says about the code that runs.

use std::fmt;

use minicbor::data::Type;
use minicbor::{Decode, Decoder, Encode, Encoder, decode, encode};

use crate::crypto::Digest;

/// A kind of trusted execution environment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Tee {
    Sgx,
    Tdx,
    Snp,
}

impl Tee {
    pub const ALL: [Self; 3] = [Self::Sgx, Self::Tdx, Self::Snp];

    /// By the name that `--tee` takes, or that a report shows.
    pub fn from_name(name: &str) -> Option<Self> {
        let is_named = |tee: &Self| tee.to_string().eq_ignore_ascii_case(name);
        let is_short = name.eq_ignore_ascii_case("snp");
        Self::ALL.into_iter().find(is_named).or(is_short.then_some(Self::Snp))
    }
}

impl fmt::Display for Tee {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Sgx => "sgx",
            Self::Tdx => "tdx",
            Self::Snp => "sev-snp",
        })
    }
}

/// Who vouches for an enclave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EvidenceKind {
    /// A launcher, whose word proves nothing against its machine's root or kernel.
    Simulated,
    Hardware(Tee),
}

impl EvidenceKind {
    pub fn is_hardware(self) -> bool {
        self != Self::Simulated
    }

    /// Whether an enclave gets the same sealing key after a reboot. Linux has none for TDX.
    pub fn has_sealing_key(self) -> bool {
        self != Self::Hardware(Tee::Tdx)
    }
}

/// The word that users see beside the platform's name.
impl fmt::Display for EvidenceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if self.is_hardware() { "hardware" } else { "simulated" })
    }
}

/// Version 1 of an enclave's record has a boolean here, in which true means SGX.
impl<C> Encode<C> for EvidenceKind {
    fn encode<W: encode::Write>(
        &self,
        e: &mut Encoder<W>,
        _: &mut C,
    ) -> Result<(), encode::Error<W::Error>> {
        match self {
            Self::Simulated => e.bool(false),
            Self::Hardware(Tee::Sgx) => e.bool(true),
            Self::Hardware(Tee::Tdx) => e.u8(2),
            Self::Hardware(Tee::Snp) => e.u8(3),
        }?
        .ok()
    }
}

impl<'b, C> Decode<'b, C> for EvidenceKind {
    fn decode(d: &mut Decoder<'b>, _: &mut C) -> Result<Self, decode::Error> {
        if d.datatype()? == Type::Bool {
            return Ok(if d.bool()? { Self::Hardware(Tee::Sgx) } else { Self::Simulated });
        }
        match d.u8()? {
            2 => Ok(Self::Hardware(Tee::Tdx)),
            3 => Ok(Self::Hardware(Tee::Snp)),
            other => Err(decode::Error::unknown_variant(other.into())),
        }
    }
}

/// All that a kind of evidence says about the code that runs. The owner computes one measurement
/// and the evidence shows one, and the two must be equal. Measurements of different kinds are never
/// equal, even if their bytes are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Measurement {
    /// The digest of the enclave's identity, or that of a VM's PCRs.
    Simulated(Digest),
    Sgx {
        mrenclave: [u8; 32],
    },
    /// What the firmware has booted. The firmware itself is in [`TdxMachine`], and must be judged
    /// too.
    Tdx {
        rtmr1: [u8; 48],
        rtmr2: [u8; 48],
    },
    Snp {
        launch_digest: [u8; 48],
    },
}

/// The TDX registers that describe a VM, and not what it has booted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct TdxMachine {
    /// The firmware.
    #[cbor(n(0), with = "minicbor::bytes")]
    pub mrtd: [u8; 48],
    /// The firmware's variables, and the VM's memory, devices and ACPI tables.
    #[cbor(n(1), with = "minicbor::bytes")]
    pub rtmr0: [u8; 48],
}

/// The SEV-SNP guest policy of every enclave: SMT is allowed, and neither debugging nor a migration
/// agent is. Bit 17 is always set.
pub const SNP_GUEST_POLICY: u64 = 0x3_0000;

impl Measurement {
    pub fn kind(&self) -> EvidenceKind {
        match self {
            Self::Simulated(_) => EvidenceKind::Simulated,
            Self::Sgx { .. } => EvidenceKind::Hardware(Tee::Sgx),
            Self::Tdx { .. } => EvidenceKind::Hardware(Tee::Tdx),
            Self::Snp { .. } => EvidenceKind::Hardware(Tee::Snp),
        }
    }

    /// Its registers, one after another, as records and endorsements hold them.
    pub fn to_bytes(&self) -> Vec<u8> {
        match self {
            Self::Simulated(digest) => digest.0.into(),
            Self::Sgx { mrenclave } => mrenclave.into(),
            Self::Tdx { rtmr1, rtmr2 } => [*rtmr1, *rtmr2].concat(),
            Self::Snp { launch_digest } => launch_digest.into(),
        }
    }

    /// The names and values of what evidence must show beside its bytes, or within them.
    pub fn details(&self) -> Vec<(&'static str, String)> {
        match self {
            Self::Simulated(_) | Self::Sgx { .. } => Vec::new(),
            Self::Tdx { rtmr1, rtmr2 } => {
                vec![("rtmr1", hex::encode(rtmr1)), ("rtmr2", hex::encode(rtmr2))]
            }
            Self::Snp { .. } => vec![("guest_policy", format!("{SNP_GUEST_POLICY:#x}"))],
        }
    }

    /// `None` unless `bytes` hold exactly the registers of that kind.
    pub fn from_bytes(kind: EvidenceKind, bytes: &[u8]) -> Option<Self> {
        Some(match kind {
            EvidenceKind::Simulated => Self::Simulated(Digest(bytes.try_into().ok()?)),
            EvidenceKind::Hardware(Tee::Sgx) => Self::Sgx { mrenclave: bytes.try_into().ok()? },
            EvidenceKind::Hardware(Tee::Tdx) => {
                let (&[rtmr1, rtmr2], []) = bytes.as_chunks() else { return None };
                Self::Tdx { rtmr1, rtmr2 }
            }
            EvidenceKind::Hardware(Tee::Snp) => Self::Snp { launch_digest: bytes.try_into().ok()? },
        })
    }
}

impl fmt::Display for Measurement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.to_bytes()))
    }
}
