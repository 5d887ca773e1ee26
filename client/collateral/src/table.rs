//! The certificate table that a host may append to an SEV-SNP report.
//!
//! Each entry is a GUID, an offset and a length, and a zero GUID ends them. sev's reader follows
//! the offsets without bounds checks, so it cannot be given bytes from a stranger.

use donjon_verifier::{AmdCollateral, Collateral, Quote, QuoteOrigin};

use crate::Error;

const ENTRY_LEN: usize = 24;
const VCEK: u128 = 0x63da758d_e664_4564_adc5_f4b93be8accd;
const VLEK: u128 = 0xa8074bc2_a25a_483e_aae6_39c045a0b8a1;
const ASK: u128 = 0x4ab7b379_bbac_4fe4_a02f_05aef327c782;
const ARK: u128 = 0xc0b406a4_a803_4952_9743_3fb6014cd0ae;
const CRL: u128 = 0x92f81bc3_5811_4d3d_97ff_d19f88dc67ea;

/// The collateral that came with `quote`, if a whole chain did.
///
/// The host chose it, and may have left out the revocation list: ask `Policy::takes_attached`.
pub fn attached(quote: &Quote) -> Result<Option<Collateral>, Error> {
    let table = quote.certificate_table();
    let (Some(leaf), Some(ask), Some(ark)) = (leaf(quote)?, find(table, ASK)?, find(table, ARK)?)
    else {
        return Ok(None);
    };
    match AmdCollateral::from_files(&[leaf, ask, ark], find(table, CRL)?) {
        Ok(collateral) => Ok(Some(Collateral::Amd(collateral))),
        Err(error) => Err(Error::Table(error.to_string())),
    }
}

/// The certificate of the key that the report says it is signed with.
pub(crate) fn leaf(quote: &Quote) -> Result<Option<&[u8]>, Error> {
    match quote.origin() {
        QuoteOrigin::Amd(chip) => {
            find(quote.certificate_table(), if chip.vlek { VLEK } else { VCEK })
        }
        QuoteOrigin::Intel(_) => Ok(None),
    }
}

fn find(table: &[u8], guid: u128) -> Result<Option<&[u8]>, Error> {
    let (entries, _) = table.as_chunks::<ENTRY_LEN>();
    let mut entries = entries.iter().take_while(|entry| !entry.starts_with(&[0; 16]));
    let Some(&[.., o0, o1, o2, o3, l0, l1, l2, l3]) =
        entries.find(|entry| entry.starts_with(&guid.to_be_bytes()))
    else {
        return Ok(None);
    };
    let offset = u32::from_le_bytes([o0, o1, o2, o3]) as usize;
    let length = u32::from_le_bytes([l0, l1, l2, l3]) as usize;
    match table.get(offset..).and_then(|rest| rest.get(..length)) {
        Some(bytes) => Ok(Some(bytes)),
        None => Err(Error::Table(format!(
            "it has {} bytes, but an entry claims {length} at offset {offset}",
            table.len()
        ))),
    }
}
