//! Gives each target its seeds and what it has found, so that none decays while it is not run.

use std::fs;
use std::path::Path;

use donjon_fuzz::{TARGETS, elf, folder, folder_records, images};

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

#[test]
fn the_folders_journal_with_any_one_byte_changed_leaves_a_sound_tree() {
    let (seed, mut replayed) = (folder_records::seeds().remove(1), 0);
    for index in 1..seed.len() {
        for byte in [0, 1, 2, 3, 4, 9, b'.', b'/', b'a', b'c', b'f', 0x7f, 0xff] {
            let mut input = seed.clone();
            input[index] = byte;
            replayed += usize::from(folder_records::check(&input).is_some());
        }
    }
    assert!(replayed > 500, "{replayed}");
}

#[test]
fn a_layer_with_any_one_byte_changed_is_refused_or_stays_inside() {
    let (seed, mut refused) = (images::entries(), 0);
    for index in 1..seed.len() {
        for byte in [0, 0x1b, b'.', b'/', b'1', b'7', b'L', b'S', b'x', 0xff] {
            let mut input = seed.clone();
            input[index] = byte;
            refused += usize::from(images::check(&input).is_none());
        }
    }
    assert!((100..5 * seed.len()).contains(&refused), "{refused}");
}

#[test]
fn the_folders_tree_agrees_with_its_model_through_random_steps() {
    for seed in 0..3 {
        assert_eq!(folder::check(&folder::random_steps(seed)), Some(()), "seed {seed}");
    }
}

#[test]
#[ignore = "a soak test"]
fn soak_the_folders_tree_agrees_with_its_model_through_many_random_steps() {
    for seed in 3..=200 {
        assert_eq!(folder::check(&folder::random_steps(seed)), Some(()), "seed {seed}");
    }
}
