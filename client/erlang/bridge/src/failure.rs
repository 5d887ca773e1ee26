//! The `Reason` of an `{error, Reason}`.

use donjon_protocol::fault::FaultKind;
use donjon_protocol::value::Value;
use donjon_session::Error;

/// `{Kind, Message}`. `donjon.erl` lists the kinds.
#[derive(Clone, Debug, PartialEq)]
pub struct ErrorReason {
    pub kind: &'static str,
    pub message: String,
}

impl ErrorReason {
    pub fn new(kind: &'static str, message: impl ToString) -> Self {
        Self { kind, message: message.to_string() }
    }

    pub fn reason(&self) -> Value {
        Value::Tuple(vec![Value::Atom(self.kind.into()), Value::Text(self.message.clone())])
    }

    /// `{error, Reason}`.
    pub fn error(&self) -> Value {
        Value::Tuple(vec![Value::Atom("error".into()), self.reason()])
    }
}

impl From<Error> for ErrorReason {
    fn from(error: Error) -> Self {
        let kind = match &error {
            _ if error.is_refusal() => "refused",
            _ if error.is_interruption() => "interrupted",
            Error::Enclave(fault) if fault.kind == FaultKind::Limit => "limit",
            Error::Enclave(_) => "failed",
            _ => "unavailable",
        };
        Self::new(kind, error)
    }
}
