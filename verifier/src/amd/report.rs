//! The fields of an SEV-SNP report.

use std::fmt;

use aws_lc_rs::signature::{ECDSA_P384_SHA384_FIXED, UnparsedPublicKey};
use sev::Generation;
use sev::firmware::guest::AttestationReport;
use sev::firmware::host::TcbVersion;
use sev::parser::ByteParser;

use crate::{Claims, QuoteError, SnpClaims, SnpTcb, Tee};

pub(crate) const REPORT_LEN: usize = 0x4a0;
const SIGNED_LEN: usize = 0x2a0;
const CHIP_ID: std::ops::Range<usize> = 0x1a0..0x1e0;
const TURIN_CHIP_ID_LEN: usize = 8;
const SCALAR_LEN: usize = 48;
const ECDSA_P384_SHA384: u32 = 1;
const KIND: &str = "SEV-SNP report";

/// A generation of EPYC processors. Each has its own root.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AmdProduct {
    Milan,
    Genoa,
    Turin,
}

impl fmt::Display for AmdProduct {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// What AMD's key service must be told to find a report's certificate.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AmdChip {
    /// More than one for a report of version 2, which does not name its processor.
    pub products: &'static [AmdProduct],
    /// `None` when the host masks it.
    pub id: Option<Vec<u8>>,
    pub tcb: SnpTcb,
    /// Signed by a cloud provider's key (VLEK) instead of the chip's own (VCEK).
    pub vlek: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct SnpReport {
    fields: AttestationReport,
    signed: Vec<u8>,
    products: &'static [AmdProduct],
}

impl SnpReport {
    pub fn parse(bytes: &[u8]) -> Result<Self, QuoteError> {
        let Some(bytes) = bytes.first_chunk::<REPORT_LEN>() else {
            let detail = format!("{} bytes of {REPORT_LEN}", bytes.len());
            return Err(QuoteError::malformed(KIND, detail));
        };
        let fields = parse_fields(bytes).map_err(|error| QuoteError::malformed(KIND, error))?;
        if fields.key_info.signing_key() > 1 {
            let what = "a report signed by neither a VCEK nor a VLEK (is MASK_CHIP_KEY set?)";
            return Err(QuoteError::Unsupported(what.into()));
        }
        if fields.sig_algo != ECDSA_P384_SHA384 {
            let algorithm = fields.sig_algo;
            return Err(QuoteError::Unsupported(format!("signature algorithm {algorithm}")));
        }
        Ok(Self { products: products(&fields)?, fields, signed: bytes[..SIGNED_LEN].to_vec() })
    }

    pub fn chip(&self) -> AmdChip {
        let id = match self.products {
            [AmdProduct::Turin] => &self.fields.chip_id[..TURIN_CHIP_ID_LEN],
            _ => &self.fields.chip_id,
        };
        AmdChip {
            products: self.products,
            id: id.iter().any(|byte| *byte != 0).then(|| id.to_vec()),
            tcb: lowest(&[self.fields.reported_tcb]),
            vlek: self.fields.key_info.signing_key() == 1,
        }
    }

    pub fn claims(&self) -> Claims {
        let fields = &self.fields;
        let debug = fields.policy.debug_allowed();
        Claims {
            snp: Some(SnpClaims {
                vmpl: fields.vmpl,
                // A guest that was launched under broken firmware stays exposed after an update,
                // and the host can go back to the committed version.
                tcb: lowest(&[fields.reported_tcb, fields.committed_tcb, fields.launch_tcb]),
                guest_policy: fields.policy.into(),
            }),
            ..Claims::new(Tee::Snp, &fields.measurement, fields.report_data, debug)
        }
    }

    pub fn allows_migration_agent(&self) -> bool {
        self.fields.policy.migrate_ma_allowed()
    }

    /// Checks the signature over the bytes as they were received. The check in the crate `sev` runs
    /// over a re-encoding of the fields, which drops the reserved bytes of each TCB version.
    pub fn is_signed_by(&self, public_key: &[u8]) -> bool {
        let mut signature = Vec::with_capacity(2 * SCALAR_LEN);
        for little_endian in [self.fields.signature.r(), self.fields.signature.s()] {
            let (scalar, padding) = little_endian.split_at(SCALAR_LEN);
            if padding.iter().any(|byte| *byte != 0) {
                return false;
            }
            signature.extend(scalar.iter().rev());
        }
        let key = UnparsedPublicKey::new(&ECDSA_P384_SHA384_FIXED, public_key);
        key.verify(&self.signed, &signature).is_ok()
    }
}

/// Part by part.
fn lowest(versions: &[TcbVersion]) -> SnpTcb {
    let part = |of: fn(&TcbVersion) -> u8| versions.iter().map(of).min().unwrap_or(0);
    SnpTcb {
        bootloader: part(|it| it.bootloader),
        tee: part(|it| it.tee),
        snp: part(|it| it.snp),
        microcode: part(|it| it.microcode),
        fmc: versions.iter().filter_map(|it| it.fmc).min(),
    }
}

fn parse_fields(bytes: &[u8; REPORT_LEN]) -> std::io::Result<AttestationReport> {
    if bytes[0] != 2 || bytes[CHIP_ID] != [0; 64] {
        return AttestationReport::from_bytes(bytes);
    }
    // The crate `sev` picks the layout of version 2 by the chip id, and gives up when a cloud masks
    // the id. A made-up id of full length makes it pick the layout of Milan and Genoa.
    let mut unmasked = *bytes;
    unmasked[CHIP_ID].fill(1);
    Ok(AttestationReport { chip_id: [0; 64], ..AttestationReport::from_bytes(&unmasked)? })
}

fn products(fields: &AttestationReport) -> Result<&'static [AmdProduct], QuoteError> {
    let Some((family, model)) = fields.cpuid_fam_id.zip(fields.cpuid_mod_id) else {
        return Ok(match fields.reported_tcb.fmc {
            Some(_) => &[AmdProduct::Turin],
            None => &[AmdProduct::Milan, AmdProduct::Genoa],
        });
    };
    match Generation::identify_cpu(family, model) {
        Ok(Generation::Milan) => Ok(&[AmdProduct::Milan]),
        Ok(Generation::Genoa) => Ok(&[AmdProduct::Genoa]),
        Ok(Generation::Turin) => Ok(&[AmdProduct::Turin]),
        _ => Err(QuoteError::Unsupported(format!("AMD family {family:#x}, model {model:#x},"))),
    }
}
