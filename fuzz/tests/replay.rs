//! Gives each target its seeds and what it has found, so that none decays between runs of the fuzzer.

use std::fs;
use std::path::Path;

use donjon_fuzz::TARGETS;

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
