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
    /// The digest of the enclave's identity.
    Simulated(Digest),
    Sgx {
        mrenclave: [u8; 32],
    },
    /// MRTD covers only the firmware. What the firmware boots is in the RTMRs.
    Tdx {
        mrtd: [u8; 48],
        rtmr: Box<[[u8; 48]; 4]>,
    },
    Snp {
        launch_digest: [u8; 48],
    },
}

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
            Self::Tdx { mrtd, rtmr } => [mrtd, rtmr.as_flattened()].concat(),
            Self::Snp { launch_digest } => launch_digest.into(),
        }
    }

    /// `None` unless `bytes` hold exactly the registers of that kind.
    pub fn from_bytes(kind: EvidenceKind, bytes: &[u8]) -> Option<Self> {
        Some(match kind {
            EvidenceKind::Simulated => Self::Simulated(Digest(bytes.try_into().ok()?)),
            EvidenceKind::Hardware(Tee::Sgx) => Self::Sgx { mrenclave: bytes.try_into().ok()? },
            EvidenceKind::Hardware(Tee::Tdx) => {
                let ([mrtd, rtmr @ ..], []) = bytes.as_chunks() else { return None };
                Self::Tdx { mrtd: *mrtd, rtmr: Box::new(rtmr.try_into().ok()?) }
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
