//! What several operations ask of an enclave's record.

use anyhow::{Context as _, Result, ensure};
use donjon_protocol::identity::{Kind, Name};
use donjon_session::record::{Location, Packed, Record};

pub fn packed_here<'a>(name: &Name, record: &'a Record) -> Result<&'a Packed> {
    record.packed.as_ref().with_context(|| {
        format!(
            "`{name}` was packed on another machine, or after this one's backup; do this there, or \
             bring its file enclaves/{name}/record here. `donjon rm {name} --forget` gives it up"
        )
    })
}

pub fn check_same_kind(name: &Name, packed: &Packed, wanted: Kind) -> Result<()> {
    let kind = packed.identity.kind;
    ensure!(
        kind == wanted,
        "`{name}` is a {kind} enclave; choose another name, or `donjon rm {name}`"
    );
    Ok(())
}

pub fn is_remote(record: &Record) -> bool {
    matches!(record.place, Location::Served(_) | Location::Connected(_))
}

pub fn has_coordinator(record: &Record) -> bool {
    record.packed.iter().chain(&record.superseded).any(|it| it.identity.coordinator.is_some())
}
