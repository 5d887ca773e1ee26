//! AMD's certificates for one chip or cloud, and the checks that need no report.

use aws_lc_rs::signature::{RSA_PSS_2048_8192_SHA384, UnparsedPublicKey};
use serde::{Deserialize, Serialize};
use x509_parser::prelude::X509Certificate;

use crate::quote::VendorQuote;
use crate::validity::Validity;
use crate::{CollateralError, FailedCheck, Quote, Reason, text, x509};

const CRL: &str = "AMD's revocation list";

/// Each part is DER.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AmdCollateral {
    /// The VCEK or the VLEK.
    #[serde(with = "hex")]
    pub leaf: Vec<u8>,
    /// The ASK or the ASVK.
    #[serde(with = "hex")]
    pub intermediate: Vec<u8>,
    /// The ARK.
    #[serde(with = "hex")]
    pub root: Vec<u8>,
    /// Empty when there is none.
    #[serde(with = "hex", default, skip_serializing_if = "Vec::is_empty")]
    pub crl: Vec<u8>,
}

impl AmdCollateral {
    /// Sorts the contents of files, each DER or PEM, into a chain. Their order does not matter.
    pub fn from_files(certificates: &[&[u8]], crl: Option<&[u8]>) -> Result<Self, CollateralError> {
        let (mut leaves, mut intermediates, mut roots) = (Vec::new(), Vec::new(), Vec::new());
        for file in certificates {
            for der in blocks(file)? {
                let certificate = x509::certificate("one of AMD's certificates", &der)
                    .map_err(|reason| CollateralError::new(reason.summary()))?;
                let kind = match certificate.is_ca() {
                    false => &mut leaves,
                    true if certificate.issuer() == certificate.subject() => &mut roots,
                    true => &mut intermediates,
                };
                if !kind.contains(&der) {
                    kind.push(der);
                }
            }
        }
        Ok(Self {
            leaf: only("VCEK or VLEK", leaves)?,
            intermediate: only("ASK or ASVK", intermediates)?,
            root: only("ARK", roots)?,
            crl: match crl {
                // An empty block of PEM must not pass for collateral that has no list.
                Some(file) => {
                    let lists = blocks(file)?.into_iter().filter(|it| !it.is_empty());
                    only("revocation list", lists.collect())?
                }
                None => Vec::new(),
            },
        })
    }

    /// Whether this is a chain whose leaf signed `quote`. It serves to choose among several chains,
    /// and says nothing about whether to trust the root.
    pub fn matches(&self, quote: &Quote) -> bool {
        match (&quote.body, self.signed_leaf()) {
            (VendorQuote::Amd(report), Ok(leaf)) => report.is_signed_by(public_key(&leaf)),
            _ => false,
        }
    }

    pub(crate) fn validity(&self) -> Result<Vec<Validity>, Reason> {
        let mut items = Vec::from(self.chain()?.each_ref().map(x509::certificate_validity));
        if !self.crl.is_empty() {
            items.push(x509::crl_validity(CRL, &self.crl)?);
        }
        Ok(items)
    }

    /// Returns the leaf once it is traced to `self.root`, which the caller must already trust.
    pub(super) fn signed_leaf(&self) -> Result<X509Certificate<'_>, Reason> {
        let [leaf, intermediate, root] = self.chain()?;
        for (subject, issuer) in [(&intermediate, &root), (&leaf, &intermediate)] {
            let item = format!("the certificate \"{}\"", x509::name(subject.subject()));
            let signed = subject.tbs_certificate.as_ref();
            check_issued_by(issuer, &item, signed, &subject.signature_value.data)?;
        }
        Ok(leaf)
    }

    /// Every leaf has serial number 0, so only an intermediate can be listed.
    pub(super) fn check_revocation(&self) -> Result<(), Reason> {
        if self.crl.is_empty() {
            return Ok(());
        }
        let [_, intermediate, root] = self.chain()?;
        let crl = x509::crl(CRL, &self.crl)?;
        check_issued_by(&root, CRL, crl.tbs_cert_list.as_ref(), &crl.signature_value.data)?;
        x509::revocation(&intermediate, &crl).map_or(Ok(()), Err)
    }

    fn chain(&self) -> Result<[X509Certificate<'_>; 3], Reason> {
        Ok([
            x509::certificate("the VCEK or VLEK", &self.leaf)?,
            x509::certificate("the ASK or ASVK", &self.intermediate)?,
            x509::certificate("the ARK", &self.root)?,
        ])
    }
}

pub(super) fn public_key<'a>(certificate: &'a X509Certificate<'_>) -> &'a [u8] {
    &certificate.public_key().subject_public_key.data
}

/// AMD signs with only one algorithm, so the algorithm that a certificate or list names for itself
/// is ignored.
fn check_issued_by(
    issuer: &X509Certificate<'_>,
    item: &str,
    signed: &[u8],
    signature: &[u8],
) -> Result<(), Reason> {
    let key = UnparsedPublicKey::new(&RSA_PSS_2048_8192_SHA384, public_key(issuer));
    if issuer.is_ca() && key.verify(signed, signature).is_ok() {
        return Ok(());
    }
    let issuer = x509::name(issuer.subject());
    Err(Reason::new(FailedCheck::Signature, format!("{item} was not issued by \"{issuer}\"")).fix(
        "get the chain for this processor generation: the ASK for a VCEK, the ASVK for a VLEK",
    ))
}

fn blocks(file: &[u8]) -> Result<Vec<Vec<u8>>, CollateralError> {
    match text::decode(file) {
        Some(pem) if pem.contains("-----BEGIN") => x509::from_pem(pem.as_bytes())
            .map_err(|error| CollateralError::new(format!("damaged PEM: {error}"))),
        _ if file.is_empty() => Ok(Vec::new()),
        _ => Ok(vec![file.to_vec()]),
    }
}

fn only(kind: &str, found: Vec<Vec<u8>>) -> Result<Vec<u8>, CollateralError> {
    match <[_; 1]>::try_from(found) {
        Ok([der]) => Ok(der),
        Err(found) => {
            Err(CollateralError::new(format!("expected one {kind}, found {}", found.len())))
        }
    }
}
