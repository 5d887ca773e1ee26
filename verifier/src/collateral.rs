//! What a vendor signs about its platforms, in the form in which it is stored and sent.

use jiff::Timestamp;

use crate::{AmdCollateral, IntelCollateral, intel, text};

/// Certificates, revocation lists and ratings. All are signed, so they may come from anywhere.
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
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, CollateralError> {
        if bytes.len() > Self::MAX_LEN {
            let limit = Self::MAX_LEN;
            return Err(CollateralError::new(format!("collateral is at most {limit} bytes")));
        }
        let json = text::decode(bytes)
            .ok_or_else(|| CollateralError::new("the collateral is not JSON: it is not text"))?;
        let json: serde_json::Value = serde_json::from_str(&json).map_err(|error| {
            CollateralError::new(format!("the collateral is not JSON: {error}"))
        })?;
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

    /// When its first part expires, by dates that are not verified. Meant for caches.
    pub fn expires(&self) -> Result<Timestamp, CollateralError> {
        let items = match self {
            Self::Intel(collateral) => intel::document_validity(collateral),
            Self::Amd(collateral) => collateral.validity(),
        };
        let items = items.map_err(|reason| CollateralError::new(reason.summary()))?;
        Ok(items.iter().fold(Timestamp::MAX, |first, item| first.min(item.until)))
    }
}
