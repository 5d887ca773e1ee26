//! Bounds the atoms that an enclave can make its callers create, since a node never frees one.

use std::collections::HashSet;

use donjon_erlang_bridge::{Failure, encode_result};
use donjon_protocol::value::Value;
use parking_lot::RwLock;

/// A sixteenth of the BEAM's table.
const MOST: usize = 1 << 16;

/// Every atom that has been passed on.
#[derive(Default)]
pub struct Budget(RwLock<HashSet<Box<str>>>);

impl Budget {
    /// Encodes a result if its new atoms fit. One that is refused uses up nothing.
    pub fn encode(&self, result: &Value) -> Result<Vec<u8>, Failure> {
        let mut new = HashSet::new();
        let encoded = encode_result(result, |atom| {
            if new.len() <= MOST && !self.0.read().contains(atom) {
                new.insert(Box::from(atom));
            }
        })?;
        if !new.is_empty() {
            let mut known = self.0.write();
            if known.len() + new.len() > MOST {
                let why =
                    format!("the enclave's results have held more than {MOST} different atoms");
                return Err(Failure::new("bad_result", why));
            }
            known.extend(new);
        }
        Ok(encoded)
    }
}
