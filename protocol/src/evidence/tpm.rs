//! The evidence of a simulated VM: a TPM 2.0 quote of the registers that its boot image decides.

use minicbor::{Decode, Encode};

use super::{ReportData, SimulatedReport};
use crate::crypto::{Digest, PublicKey, Signed};
use crate::encoding::Bytes;

/// The TPML_PCR_SELECTION of PCRs 4, 5, 9, 11, 12 and 13 in the SHA-384 bank.
pub const PCR_SELECTION: [u8; 10] = [0, 0, 0, 1, 0x00, 0x0c, 3, 0b0011_0000, 0b0011_1010, 0];

#[derive(Clone, Debug, Encode, Decode)]
pub struct TpmQuote {
    /// The TPM's attestation key: an uncompressed point of P-256.
    #[n(0)]
    pub key: Bytes,
    /// The TPMS_ATTEST, whose extra data is the report data.
    #[n(1)]
    pub attest: Bytes,
    /// ECDSA with SHA-256: r and then s, in 32 bytes each.
    #[n(2)]
    pub signature: Bytes,
    /// The launcher that has started the VM, and its report with the [`voucher`] of the key.
    #[n(3)]
    pub launcher: Option<(PublicKey, Signed<SimulatedReport>)>,
}

/// Names a TPM in the form of a host key. That is what an owner trusts where there is no launcher.
pub fn fingerprint(key: &[u8]) -> PublicKey {
    PublicKey(Digest::labelled("donjon tpm key 1", &Digest::of(key)).0)
}

/// The report data with which a launcher vouches for a TPM's key. No session has such data.
pub fn voucher(key: &[u8]) -> ReportData {
    let mut data = [0; 64];
    data[..32].copy_from_slice(&fingerprint(key).0);
    data
}
