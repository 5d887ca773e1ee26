//! Gives each target its seeds and what it has found, so that none decays while it is not run.

use std::fs;
use std::path::Path;

use donjon_fuzz::{TARGETS, elf};

#[test]
fn every_seed_gets_to_the_end_and_what_was_found_stays_fixed() {
    let here = Path::new(env!("CARGO_MANIFEST_DIR"));
    assert_eq!(fs::read_dir(here.join("targets")).unwrap().count(), TARGETS.len());
    for target in TARGETS {
        for (index, seed) in (target.seeds)().iter().enumerate() {
            assert!((target.check)(seed).is_some(), "{} refuses its seed {index}", target.name);
        }
        for found in fs::read_dir(here.join("found").join(target.name)).into_iter().flatten() {
            (target.check)(&fs::read(found.unwrap().path()).unwrap());
        }
    }
}

#[test]
fn a_small_library_cannot_name_a_million_versions() {
    assert_eq!(elf::check(&elf::library(100)), Some(()));
    assert_eq!(elf::check(&elf::library(1000)), None);
}
