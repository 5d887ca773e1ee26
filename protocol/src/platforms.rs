//! The platforms, and what each can do.
//!
//! Other code asks for a [capability](Capabilities), and never compares a [`Platform`]. What is
//! particular to one platform is behind three traits: in `trusted/platforms` for the inside of an
//! enclave, in `host/src/platforms` for its launch, and in `owner/src/platforms` for its packing.

use std::fmt;

use minicbor::{Decode, Encode};

use crate::evidence::{EvidenceKind, Tee};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
#[cbor(index_only)]
pub enum Platform {
    #[default]
    #[n(0)]
    Process,
    #[n(1)]
    Sgx,
    #[n(2)]
    Vm,
}

/// What a platform can do. There is no default, so a new platform has to answer every question.
#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    /// Whether a workload gets processes, mounts and a network of its own, apart from the core.
    pub starts_programs: bool,
    /// Whether the enclave boots a kernel of its own, on processors of its own.
    pub boots_kernel: bool,
    /// Whether the host can pass descriptors to the enclave. Rings in shared memory and the
    /// host's UNIX sockets need that.
    pub takes_descriptors: bool,
    /// The hardware that can vouch for an enclave there. Without any, evidence is always simulated.
    pub hardware: &'static [Tee],
}

impl Platform {
    pub const ALL: [Self; 3] = [Self::Process, Self::Vm, Self::Sgx];

    /// Whether an enclave gets this one if its owner names none.
    pub fn is_default(self) -> bool {
        self == Self::default()
    }

    pub fn capabilities(self) -> Capabilities {
        match self {
            Self::Process => Capabilities {
                starts_programs: true,
                boots_kernel: false,
                takes_descriptors: true,
                hardware: &[],
            },
            Self::Vm => Capabilities {
                starts_programs: true,
                boots_kernel: true,
                takes_descriptors: false,
                hardware: &[Tee::Tdx, Tee::Snp],
            },
            Self::Sgx => Capabilities {
                starts_programs: false,
                boots_kernel: false,
                takes_descriptors: false,
                hardware: &[Tee::Sgx],
            },
        }
    }

    /// Whether an enclave on this platform can have such evidence. Every platform can be simulated.
    pub fn can_give(self, evidence: EvidenceKind) -> bool {
        match evidence {
            EvidenceKind::Simulated => true,
            EvidenceKind::Hardware(tee) => self.capabilities().hardware.contains(&tee),
        }
    }

    /// The names of the platforms that have a capability, joined by "or", for a message.
    pub fn names_with(capability: impl Fn(Capabilities) -> bool) -> String {
        let able = Self::ALL.into_iter().filter(|it| capability(it.capabilities()));
        Vec::from_iter(able.map(|it| it.to_string())).join(" or ")
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Process => "process",
            Self::Vm => "vm",
            Self::Sgx => "sgx",
        })
    }
}
