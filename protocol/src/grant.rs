//! What the owner lets a caller do.

use std::fmt;
use std::str::FromStr;

use minicbor::{Decode, Encode};

use crate::crypto::PublicKey;
use crate::identity::Name;
use crate::text::Escaped;

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Grant {
    #[n(0)]
    pub caller: Name,
    #[n(1)]
    pub key: PublicKey,
    #[n(2)]
    pub permits: Vec<Permit>,
}

/// The operations that can be granted. All others are the owner's alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(index_only)]
pub enum Operation {
    #[n(0)]
    Call,
    #[n(1)]
    Logs,
    #[n(2)]
    Audit,
    #[n(3)]
    Sign,
    #[n(4)]
    Decrypt,
    #[n(5)]
    Generate,
    #[n(6)]
    Import,
    /// Deleting a key, or setting its certificate.
    #[n(7)]
    Manage,
}

impl Operation {
    /// The operations whose target is a key's label.
    pub const ON_KEYS: [Self; 5] =
        [Self::Sign, Self::Decrypt, Self::Generate, Self::Import, Self::Manage];

    pub fn name(self) -> &'static str {
        match self {
            Self::Call => "call",
            Self::Logs => "logs",
            Self::Audit => "audit",
            Self::Sign => "sign",
            Self::Decrypt => "decrypt",
            Self::Generate => "generate",
            Self::Import => "import",
            Self::Manage => "manage",
        }
    }
}

/// `OPERATION:PATTERN`.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Permit {
    #[n(0)]
    pub operation: Operation,
    #[n(1)]
    pub pattern: String,
}

impl Permit {
    pub fn covers(&self, operation: Operation, target: &str) -> bool {
        self.operation == operation && matches(&self.pattern, target)
    }
}

/// Whether `text` fits `pattern`, in which `*` stands for any run of characters.
pub fn matches(pattern: &str, text: &str) -> bool {
    let Some((first, rest)) = pattern.split_once('*') else { return pattern == text };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = text.strip_prefix(first).and_then(|text| text.strip_suffix(last));
    between
        .and_then(|text| {
            middle.split('*').try_fold(text, |text, piece| Some(text.split_once(piece)?.1))
        })
        .is_some()
}

#[derive(Debug, thiserror::Error)]
#[error(
    "`{}` is not OPERATION:PATTERN; write call:FUNCTION, logs:*, audit:*, or one of sign, \
     decrypt, generate, import and manage with :LABEL (* matches anything)",
    Escaped(.0)
)]
pub struct BadPermit(String);

impl FromStr for Permit {
    type Err = BadPermit;

    fn from_str(text: &str) -> Result<Self, BadPermit> {
        let parsed = text.split_once(':').and_then(|(name, pattern)| {
            let mut known = [Operation::Call, Operation::Logs, Operation::Audit]
                .into_iter()
                .chain(Operation::ON_KEYS);
            let operation = known.find(|known| known.name().eq_ignore_ascii_case(name))?;
            let can_match = match operation {
                Operation::Logs | Operation::Audit => pattern == "*",
                _ => (1..=256).contains(&pattern.len()),
            };
            can_match.then(|| Self { operation, pattern: pattern.into() })
        });
        parsed.ok_or_else(|| BadPermit(text.into()))
    }
}

impl fmt::Display for Permit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.operation.name(), Escaped(&self.pattern))
    }
}
