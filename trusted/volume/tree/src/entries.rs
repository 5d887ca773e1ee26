//! The names in a directory.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use crate::Number;

/// A name keeps its position for as long as it exists, so a listing that is interrupted by changes
/// neither skips nor repeats it. Positions start at 1.
#[derive(Clone, Default)]
pub struct Entries {
    by_name: BTreeMap<Arc<[u8]>, (u64, Number)>,
    by_position: BTreeMap<u64, Arc<[u8]>>,
    last_position: u64,
}

impl Entries {
    pub fn get(&self, name: &[u8]) -> Option<Number> {
        self.by_name.get(name).map(|(_, node)| *node)
    }

    pub fn is_empty(&self) -> bool {
        self.by_name.is_empty()
    }

    /// Gives the node that had the name before.
    pub fn insert(&mut self, name: &[u8], node: Number) -> Option<Number> {
        if let Some((_, old)) = self.by_name.get_mut(name) {
            return Some(std::mem::replace(old, node));
        }
        let name: Arc<[u8]> = name.into();
        self.last_position += 1;
        self.by_position.insert(self.last_position, name.clone());
        self.by_name.insert(name, (self.last_position, node));
        None
    }

    pub fn remove(&mut self, name: &[u8]) -> Option<Number> {
        let (position, node) = self.by_name.remove(name)?;
        self.by_position.remove(&position);
        Some(node)
    }

    /// The position, name and node of each entry past this position.
    pub fn after(&self, position: u64) -> impl Iterator<Item = (u64, &[u8], Number)> {
        let names = self.by_position.range((Excluded(position), Unbounded));
        names.map(|(position, name)| (*position, &**name, self.by_name[name].1))
    }
}
