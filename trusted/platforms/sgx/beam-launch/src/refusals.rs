//! Keeps a workload that is refused over and over from filling its log.

use std::collections::BTreeMap;

/// How many different refusals are told apart.
const MAX_KINDS: usize = 256;
const OTHERS: &str = "something else was refused, after too many different refusals to list";

#[derive(Default)]
pub struct RefusalCounts(BTreeMap<String, u64>);

impl RefusalCounts {
    pub const fn new() -> Self {
        Self(BTreeMap::new())
    }

    /// Gives a line to log at the first such refusal, and again whenever their count is a power of
    /// ten.
    pub fn count(&mut self, refusal: &str) -> Option<String> {
        let has_room = self.0.len() < MAX_KINDS || self.0.contains_key(refusal);
        let refusal = if has_room { refusal } else { OTHERS };
        let count = self.0.entry(refusal.into()).or_default();
        *count += 1;
        match *count {
            1 => Some(refusal.into()),
            count if count == 10u64.pow(count.ilog10()) => {
                Some(format!("{refusal} ({count} times)"))
            }
            _ => None,
        }
    }
}
