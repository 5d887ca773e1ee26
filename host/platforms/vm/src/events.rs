//! What the firmware, the stub and the kernel measure during a boot, and the registers that result.

use std::collections::BTreeMap;

use crate::hash::{Sha384, sha256, sha384};

/// The events that every boot has, as the TCG's PC Client firmware profile spells them.
const CALL: &str = "Calling EFI Application from Boot Option";
const SEPARATOR: &str = "\0\0\0\0";
const EXITS: [&str; 2] =
    ["Exit Boot Services Invocation", "Exit Boot Services Returned with Success"];

/// The hashes that differ from one image to another.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BootEvents {
    /// `None` for a direct boot.
    pub partition_table: Option<Sha384>,
    /// The Authenticode hash of the program that the firmware starts.
    pub first_program: Sha384,
    /// The same of each program that is started after it.
    pub later_programs: Vec<Sha384>,
    /// The hash of each section's name, and then of its contents. Only a TPM gets these.
    pub sections: Vec<Sha384>,
    /// As the kernel gets it: in UTF-16, with a closing NUL.
    pub command_line: Sha384,
    pub initrd: Sha384,
}

impl BootEvents {
    /// TDX's register for the programs that ran.
    pub fn rtmr1(&self) -> Sha384 {
        extend([self.programs(true), exits()].concat())
    }

    /// TDX's register for what the kernel was given. No other register shows it when a host
    /// replaces the command line.
    pub fn rtmr2(&self) -> Sha384 {
        extend([self.command_line, self.initrd])
    }

    /// The registers of a TPM's SHA-384 bank that the image alone decides, by number.
    pub fn pcrs(&self) -> BTreeMap<u8, Sha384> {
        let table = Vec::from_iter(self.partition_table);
        BTreeMap::from([
            (4, extend(self.programs(false))),
            (5, extend([vec![sha384([SEPARATOR])], table, exits()].concat())),
            (9, self.rtmr2()),
            (11, extend(self.sections.clone())),
            // The stub extends these with a command line, credentials or extensions from the host.
            (12, extend([])),
            (13, extend([])),
        ])
    }

    /// The digest of [`Self::pcrs`] in a TPM's quote.
    pub fn pcr_digest(&self) -> [u8; 32] {
        sha256(Vec::from_iter(self.pcrs().into_values()).as_flattened())
    }

    /// A program that the host hands over is loaded before the firmware turns to its boot options.
    /// A program on a disk is loaded after that. RTMR1 gets the partition table just before that
    /// program, while a TPM gets it in another register.
    fn programs(&self, with_table: bool) -> Vec<Sha384> {
        let table = self.partition_table.filter(|_| with_table);
        let (call, separator) = (sha384([CALL]), sha384([SEPARATOR]));
        let mut events = match self.partition_table {
            None => vec![self.first_program, call, separator],
            Some(_) => {
                [call, separator].into_iter().chain(table).chain([self.first_program]).collect()
            }
        };
        events.extend(&self.later_programs);
        events
    }
}

fn exits() -> Vec<Sha384> {
    EXITS.map(|text| sha384([text])).into()
}

/// The value of a register that starts at zero, and is extended with each event in turn.
fn extend(events: impl IntoIterator<Item = Sha384>) -> Sha384 {
    events.into_iter().fold([0; 48], |register, event| sha384([register, event]))
}
