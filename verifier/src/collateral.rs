//! What a vendor signs about its platforms, in the form in which it is stored and sent.

use std::ops::RangeInclusive;

use jiff::Timestamp;
use serde_json::Value;

use crate::quote::VendorQuote;
use crate::{AmdCollateral, IntelCollateral, Quote, intel, text, x509};

/// The keys of the JSON that hold bytes: Intel's, and then AMD's.
const BINARY_KEYS: [&str; 8] = [
    "root_ca_crl",
    "pck_crl",
    "tcb_info_signature",
    "qe_identity_signature",
    "leaf",
    "intermediate",
    "root",
    "crl",
];

/// Certificates, revocation lists and ratings. All are signed, so they may come from anywhere,
/// but a source can [leave a list out](Collateral::lacks_revocation_list).
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Collateral {
    Intel(Box<IntelCollateral>),
    Amd(AmdCollateral),
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct CollateralError(String);

impl CollateralError {
    pub(crate) fn new(message: impl AsRef<str>) -> Self {
        Self(text::printable(message.as_ref()))
    }
}

impl Collateral {
    /// The most input that [`Collateral::from_bytes`] reads.
    pub const MAX_LEN: usize = 4 * 1024 * 1024;

    /// Reads the JSON that [`Collateral::to_bytes`] writes. For Intel that is dcap-qvl's layout.
    /// Other tools write its bytes in PEM, in base64 or as a list of numbers, which are read too.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, CollateralError> {
        if bytes.len() > Self::MAX_LEN {
            let limit = Self::MAX_LEN;
            return Err(CollateralError::new(format!("collateral is at most {limit} bytes")));
        }
        let json = text::decode(bytes)
            .ok_or_else(|| CollateralError::new("the collateral is not JSON: it is not text"))?;
        let mut json: Value = serde_json::from_str(&json).map_err(|error| {
            CollateralError::new(format!("the collateral is not JSON: {error}"))
        })?;
        for key in BINARY_KEYS {
            let Some(value) = json.get_mut(key) else { continue };
            let damaged =
                |problem| CollateralError::new(format!("`{key}` in the collateral {problem}"));
            *value = hex::encode(bytes_of(value).map_err(damaged)?).into();
        }
        let collateral = if json.get("tcb_info").is_some() {
            serde_json::from_value(json).map(Self::Intel)
        } else if json.get("leaf").is_some() {
            serde_json::from_value(json).map(Self::Amd)
        } else {
            return Err(CollateralError::new(
                "this JSON is not collateral: it has neither `tcb_info` (Intel) nor `leaf` (AMD)",
            ));
        };
        collateral
            .map_err(|error| CollateralError::new(format!("the collateral is damaged: {error}")))
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        match self {
            Self::Intel(collateral) => serde_json::to_vec(collateral),
            Self::Amd(collateral) => serde_json::to_vec(collateral),
        }
        .expect("collateral holds only strings")
    }

    /// Adds the PCK certificate of an Intel quote. Intel issues it anew whenever a host asks, so a
    /// later quote may carry one that was not valid while this collateral was.
    #[must_use]
    pub fn with_certificate_of(mut self, quote: &Quote) -> Self {
        if let (Self::Intel(collateral), VendorQuote::Intel(quote)) = (&mut self, &quote.body) {
            collateral.pck_certificate_chain = Some(x509::to_pem(&quote.pck_chain));
        }
        self
    }

    /// Only AMD's can. Nothing in it then expires for years, and nothing can be revoked.
    pub fn lacks_revocation_list(&self) -> bool {
        matches!(self, Self::Amd(amd) if amd.crl.is_empty())
    }

    /// When its first part expires, by dates that are not verified. Meant for caches.
    pub fn expires(&self) -> Result<Timestamp, CollateralError> {
        self.validity().map(|it| *it.end())
    }

    /// While all its parts are valid, by dates that are not verified.
    pub fn validity(&self) -> Result<RangeInclusive<Timestamp>, CollateralError> {
        let items = match self {
            Self::Intel(collateral) => intel::document_validity(collateral),
            Self::Amd(collateral) => collateral.validity(),
        };
        let items = items.map_err(|reason| CollateralError::new(reason.summary()))?;
        let from = items.iter().fold(Timestamp::MIN, |last, item| last.max(item.from));
        Ok(from..=items.iter().fold(Timestamp::MAX, |first, item| first.min(item.until)))
    }
}

fn bytes_of(value: &Value) -> Result<Vec<u8>, String> {
    match value {
        Value::String(text) => der_from_text(text),
        Value::Null => Ok(Vec::new()),
        other => serde_json::from_value(other.clone()).map_err(|_| UNREADABLE.into()),
    }
}

const UNREADABLE: &str = "is not whole hex, base64 or PEM; copy it again";

/// Reads one certificate, revocation list or signature. An error is the end of a sentence about it.
pub fn der_from_text(text: &str) -> Result<Vec<u8>, String> {
    if !text.contains("-----BEGIN") {
        return text::from_hex_or_base64(text).map_err(|_| UNREADABLE.into());
    }
    let blocks =
        x509::from_pem(text.as_bytes()).map_err(|error| format!("is damaged PEM: {error}"))?;
    match <[_; 1]>::try_from(blocks) {
        Ok([der]) => Ok(der),
        Err(blocks) => Err(format!("must have one whole PEM block, and has {}", blocks.len())),
    }
}
