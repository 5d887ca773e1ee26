//! The files of deployments, which lie over the workload's own and are no part of the journal.

use std::collections::{BTreeMap, BTreeSet};

use donjon_tree::{Entries, FIRST_TRANSIENT, Number, Place};

#[derive(Default)]
pub struct Provided {
    by_directory: BTreeMap<Number, Entries>,
    /// The directories that hold one at any depth. They cannot be moved or removed.
    holders: BTreeSet<Number>,
}

pub fn is_provided(number: Number) -> bool {
    number >= FIRST_TRANSIENT
}

impl Provided {
    pub fn entries(&self, directory: Number) -> Option<&Entries> {
        self.by_directory.get(&directory)
    }

    pub fn find(&self, directory: Number, name: &[u8]) -> Option<Number> {
        self.entries(directory)?.get(name)
    }

    pub fn is_or_holds_one(&self, number: Number) -> bool {
        is_provided(number) || self.holders.contains(&number)
    }

    /// Gives the file that it replaces.
    pub fn insert(&mut self, place: &Place, file: Number, above: Vec<Number>) -> Option<Number> {
        self.holders.extend(above);
        self.by_directory.entry(place.directory).or_default().insert(&place.name, file)
    }

    pub fn all(&self) -> impl Iterator<Item = (Place, Number)> {
        self.by_directory.iter().flat_map(|(directory, entries)| {
            entries.after(0).map(|(_, name, file)| (Place::new(*directory, name), file))
        })
    }
}
