//! Bounds the atoms that an enclave can make its callers create, since a node never frees one.

use std::collections::HashSet;

use donjon_erlang_bridge::{ErrorReason, encode_result};
use donjon_protocol::value::Value;
use parking_lot::RwLock;

/// A sixteenth of the BEAM's table.
const MAX_ATOMS: usize = 1 << 16;

/// Every atom that has been passed on.
#[derive(Default)]
pub struct AtomBudget(RwLock<HashSet<Box<str>>>);

impl AtomBudget {
    /// Encodes a result if its new atoms fit. One that is refused uses up nothing.
    pub fn encode(&self, result: &Value) -> Result<Vec<u8>, ErrorReason> {
        let mut new = HashSet::new();
        let encoded = encode_result(result, |atom| {
            if new.len() <= MAX_ATOMS && !self.0.read().contains(atom) {
                new.insert(Box::from(atom));
            }
        })?;
        if !new.is_empty() {
            let mut known = self.0.write();
            if known.len() + new.len() > MAX_ATOMS {
                let why = format!(
                    "the enclave's results have held more than {MAX_ATOMS} different atoms"
                );
                return Err(ErrorReason::new("bad_result", why));
            }
            known.extend(new);
        }
        Ok(encoded)
    }
}
