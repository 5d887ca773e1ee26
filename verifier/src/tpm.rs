//! Checks the quote of a simulated VM's TPM.

use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED, UnparsedPublicKey};
use donjon_protocol::crypto::{Digest, PublicKey};
use donjon_protocol::evidence::SimulatedReport;
use donjon_protocol::evidence::tpm::{PCR_SELECTION, TpmQuote, fingerprint, voucher};
use donjon_protocol::identity::Identity;

/// TPM_GENERATED_VALUE and TPM_ST_ATTEST_QUOTE.
const QUOTE_MARK: [u8; 6] = [0xff, b'T', b'C', b'G', 0x80, 0x18];
/// The clock's state and the firmware's version.
const UNUSED_FIELDS: usize = 17 + 8;

/// Whose word the quote rests on: the launcher's, or without one the TPM's own.
pub fn host_of(quote: &TpmQuote) -> PublicKey {
    quote.launcher.as_ref().map_or_else(|| fingerprint(&quote.key), |(host, _)| *host)
}

/// The digest of the PCRs as the measurement, and the report data. `None` if anything is forged.
pub fn read(quote: &TpmQuote, identity: &Identity) -> Option<SimulatedReport> {
    if let Some((host, report)) = &quote.launcher {
        let SimulatedReport { measurement, report_data } = report.verify(host).ok()?;
        ((measurement, report_data) == (identity.digest(), voucher(&quote.key))).then_some(())?;
    }
    let key = UnparsedPublicKey::new(&ECDSA_P256_SHA256_FIXED, &**quote.key);
    key.verify(&quote.attest, &quote.signature).ok()?;

    let (signer_size, rest) = quote.attest.strip_prefix(&QUOTE_MARK)?.split_first_chunk()?;
    let rest = rest.get(u16::from_be_bytes(*signer_size).into()..)?;
    let (report_data, rest) = rest.strip_prefix(&[0, 64])?.split_first_chunk()?;
    let digest = rest.get(UNUSED_FIELDS..)?.strip_prefix(&PCR_SELECTION)?.strip_prefix(&[0, 32])?;
    Some(SimulatedReport {
        measurement: Digest(digest.try_into().ok()?),
        report_data: *report_data,
    })
}
