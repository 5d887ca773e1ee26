//! A copy of a sealed folder: a backup, or what a host keeps to put back later.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

#[derive(Clone, Default, PartialEq)]
pub struct Snapshot(pub BTreeMap<String, Vec<u8>>);

impl Snapshot {
    pub fn of(folder: &Path) -> Self {
        // A running enclave may remove a file meanwhile.
        let files = fs::read_dir(folder).into_iter().flatten().flatten().flat_map(|file| {
            Some((file.file_name().into_string().unwrap(), fs::read(file.path()).ok()?))
        });
        // The root's spare is blank, and no part of the state.
        Self(files.filter(|(name, _)| name != "draft.tmp").collect())
    }

    pub fn put_into(&self, folder: &Path) {
        donjon_local_files::remove_folder(folder).unwrap();
        fs::create_dir_all(folder).unwrap();
        self.0.iter().for_each(|(name, bytes)| fs::write(folder.join(name), bytes).unwrap());
    }

    pub fn edited(&self, file: &str, edit: impl FnOnce(&mut Vec<u8>)) -> Self {
        let mut copy = self.clone();
        edit(copy.0.get_mut(file).unwrap());
        copy
    }

    pub fn shows(&self, text: &str) -> bool {
        self.0.values().any(|bytes| bytes.windows(text.len()).any(|it| it == text.as_bytes()))
    }
}

pub fn size_of(folder: &Path) -> u64 {
    fs::read_dir(folder).unwrap().flatten().flat_map(|it| it.metadata()).map(|it| it.len()).sum()
}
