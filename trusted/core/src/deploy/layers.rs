//! What runs is a list of deployments, each laid over those before it.
//!
//! A deployment's journal never changes. A variable or file that its [`Contents`] no longer name
//! is left out when the journal is read.

use std::collections::{BTreeMap, BTreeSet};

use donjon_protocol::encoding::decode;
use donjon_protocol::fault::Fault;
use donjon_protocol::text::Escaped;
use donjon_protocol::workload::{Area, Contents, Part};

use crate::data::DataFolder;
use crate::image::Deployment;
use donjon_store::{DraftJournal, Encoded, Store};

pub const JOURNAL_PREFIX: &str = "workload-";

pub fn journal(id: u64) -> String {
    format!("{JOURNAL_PREFIX}{id}")
}

pub fn merged(layers: &[Deployment]) -> Contents {
    let mut contents = Contents::default();
    layers.iter().for_each(|layer| contents.merge(&layer.contents));
    contents
}

/// Adds `newest`, and drops the layers that it replaces completely.
pub fn with(mut layers: Vec<Deployment>, newest: Deployment) -> Vec<Deployment> {
    layers.retain(|older| !newest.contents.replaces(&older.contents));
    layers.push(newest);
    layers
}

/// A name may be that of a variable, of a file, or of a folder of files.
pub fn unset(layers: &mut [Deployment], names: &BTreeSet<String>) -> Result<(), Fault> {
    for name in names {
        let (folder, mut removed) = (format!("{}/", name.trim_end_matches('/')), 0);
        for Deployment { contents: Contents { variables, files, .. }, .. } in layers.iter_mut() {
            let before = variables.len() + files.len();
            variables.remove(name);
            files.retain(|file, _| file != name && !file.starts_with(&folder));
            removed += before - variables.len() - files.len();
        }
        if removed == 0 {
            return Err(Fault::missing(format!(
                "there is no variable or file `{}` to unset; `donjon status` lists them",
                Escaped(name)
            )));
        }
    }
    Ok(())
}

pub fn decoded(
    records: impl Iterator<Item = Result<Vec<u8>, Fault>>,
) -> impl Iterator<Item = Result<Vec<Part>, Fault>> {
    records.map(|record| decode(&record?).map_err(Fault::state))
}

pub fn parts<'a>(
    store: &'a Store,
    layer: &'a Deployment,
) -> impl Iterator<Item = Result<Vec<Part>, Fault>> + 'a {
    let (Contents { code, files, variables }, mut is_kept) = (&layer.contents, false);
    decoded(store.read(&journal(layer.id))).map(move |batch| {
        let mut batch = batch?;
        batch.retain(|part| {
            is_kept = match part {
                Part::Data(_) => is_kept,
                Part::File(Area::Given, name) => files.contains_key(name),
                Part::Variable(name, _) => variables.contains_key(name),
                Part::File(..) | Part::Alias(..) => !code.is_empty(),
            };
            is_kept
        });
        Ok(batch)
    })
}

/// Copies into a new release the variables and files of `layers` that it does not bring itself.
/// The journal of the old release can then go.
pub fn carry_over(
    store: &Store,
    layers: &[Deployment],
    release: &mut Contents,
    draft: &mut DraftJournal,
) -> Result<(), Fault> {
    for Deployment { id, contents } in layers.iter().rev() {
        let mut missing = Contents { code: BTreeMap::new(), ..contents.clone() };
        missing.files.retain(|name, _| !release.files.contains_key(name));
        missing.variables.retain(|name, _| !release.variables.contains_key(name));
        if missing == Contents::default() {
            continue;
        }
        release.merge(&missing);
        for batch in parts(store, &Deployment { id: *id, contents: missing }) {
            Some(batch?)
                .filter(|it| !it.is_empty())
                .map_or(Ok(()), |it| draft.push(Encoded(it)))?;
        }
    }
    Ok(())
}

/// Removes the files of a rejected deployment, and puts back the files of `layers` that they
/// have replaced.
pub fn take_back_files(
    data: &DataFolder,
    store: &Store,
    layers: &[Deployment],
    names: BTreeSet<String>,
) -> Result<(), Fault> {
    let mut earlier = BTreeMap::<String, Vec<u8>>::new();

    for layer in layers.iter().filter(|_| !names.is_empty()) {
        let mut open: Option<&mut Vec<u8>> = None;
        for batch in parts(store, layer) {
            for part in batch? {
                match (&part, part.name_in_data().filter(|name| names.contains(*name))) {
                    (Part::Data(bytes), _) => {
                        open.iter_mut().for_each(|it| it.extend(bytes.iter()))
                    }
                    (_, Some(name)) => {
                        open = Some(earlier.entry(name.into()).and_modify(Vec::clear).or_default());
                    }
                    _ => open = None,
                }
            }
        }
    }
    names.iter().filter(|name| !earlier.contains_key(*name)).for_each(|it| data.withdraw(it));
    earlier.into_iter().try_for_each(|(name, bytes)| data.provide(&name, bytes))
}

pub fn variable(part: &Part) -> Option<(String, String)> {
    match part {
        Part::Variable(name, value) => Some((name.clone(), value.clone())),
        _ => None,
    }
}
