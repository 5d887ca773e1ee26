//! The registers with which QEMU and KVM start a vCPU of an SEV-SNP guest.
//!
//! The offsets are those of the VMSA in AMD's Architecture Programmer's Manual, volume 2, B-4.

use std::num::NonZeroU16;

use super::PAGE;

/// The reset vector.
pub const FIRST_VCPU_START: u32 = 0xffff_fff0;

/// The number of vCPUs and their model, both of which are in the launch digest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Vcpus {
    pub(super) count: NonZeroU16,
    /// Family, model and stepping, as CPUID gives them.
    signature: u32,
}

impl Vcpus {
    /// The models as QEMU's `-cpu` names them, with their signatures.
    pub const MODELS: [(&str, u32); 5] = [
        ("EPYC-v4", 0x80_0f12),
        ("EPYC-Rome", 0x83_0f10),
        ("EPYC-Milan", 0xa0_0f11),
        ("EPYC-Genoa", 0xa1_0f10),
        ("EPYC-Turin", 0xb0_0f00),
    ];

    /// Gives `None` for a model that is not among [`Self::MODELS`].
    pub fn new(count: NonZeroU16, model: &str) -> Option<Self> {
        let (_, signature) =
            Self::MODELS.into_iter().find(|it| it.0.eq_ignore_ascii_case(model))?;
        Some(Self { count, signature })
    }

    /// A processor just after a reset, in real mode, about to run the code at `start`.
    pub(super) fn vmsa(&self, start: u32) -> [u8; PAGE] {
        const DATA: u16 = 0x93;
        const LIMIT: u32 = 0xffff;
        let start = u64::from(start);
        // The selector, the attributes and the base.
        let segments: [(u16, u16, u64); 10] = [
            (0, DATA, 0),                    // ES
            (0xf000, 0x9b, start & !0xffff), // CS
            (0, DATA, 0),                    // SS
            (0, DATA, 0),                    // DS
            (0, DATA, 0),                    // FS
            (0, DATA, 0),                    // GS
            (0, 0, 0),                       // GDTR
            (0, 0x82, 0),                    // LDTR
            (0, 0, 0),                       // IDTR
            (0, 0x8b, 0),                    // TR
        ];
        let registers: [(usize, u64); 13] = [
            (0x0d0, 0x1000),                // EFER: SVME
            (0x148, 0x40),                  // CR4: MCE
            (0x158, 0x10),                  // CR0: ET
            (0x160, 0x400),                 // DR7
            (0x168, 0xffff_0ff0),           // DR6
            (0x170, 2),                     // RFLAGS
            (0x178, start & 0xffff),        // RIP
            (0x268, 0x0007_0406_0007_0406), // G_PAT
            (0x310, self.signature.into()), // RDX
            (0x3b0, 1),                     // SEV_FEATURES: SNP is active, and nothing else
            (0x3e8, 1),                     // XCR0: x87
            (0x408, 0x1f80),                // MXCSR
            (0x410, 0x37f),                 // the x87 control word
        ];
        let mut page = [0; PAGE];
        for (place, (selector, attributes, base)) in page.chunks_mut(16).zip(segments) {
            place[..2].copy_from_slice(&selector.to_le_bytes());
            place[2..4].copy_from_slice(&attributes.to_le_bytes());
            place[4..8].copy_from_slice(&LIMIT.to_le_bytes());
            place[8..].copy_from_slice(&base.to_le_bytes());
        }
        for (offset, value) in registers {
            page[offset..offset + 8].copy_from_slice(&value.to_le_bytes());
        }
        page
    }
}
