use std::collections::BTreeMap;
use std::path::{Component, Path};

use donjon_protocol::fault::Fault;
use donjon_protocol::workload::{Area, Contents, ContentsHasher, MAX_ENTRIES, Part, check_path};
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;

use crate::support::{bytes, seeded};

type Files = BTreeMap<String, Vec<u8>>;

fn take(parts: impl IntoIterator<Item = Part>) -> Result<Contents, Fault> {
    let mut inventory = ContentsHasher::default();
    parts.into_iter().try_for_each(|part| inventory.add(&part))?;
    inventory.finish()
}

fn parts<'a>(
    area: Area,
    files: impl IntoIterator<Item = (&'a String, &'a Vec<u8>)>,
    chunk: usize,
) -> Vec<Part> {
    let each = files.into_iter().flat_map(|(name, bytes)| {
        let data = bytes.chunks(chunk).map(|it| Part::Data(it.to_vec().into()));
        std::iter::once(Part::File(area, name.clone())).chain(data)
    });
    each.collect()
}

fn files() -> impl Strategy<Value = Files> {
    btree_map("[ab]{1,2}", bytes(), 1..4)
}

fn area() -> impl Strategy<Value = Area> {
    prop_oneof![Just(Area::Release), Just(Area::Code), Just(Area::Given)]
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn a_path_is_taken_if_it_is_plain_and_relative(steps in vec("|\\.{1,3}|a|\\.a|é|\0", 1..4)) {
        let path = steps.join("/");
        let plain: Vec<_> = Path::new(&path).components().filter_map(|step| match step {
            Component::Normal(name) => name.to_str(),
            _ => None,
        }).collect();
        let is_plain = !plain.is_empty() && plain.join("/") == path && !path.contains('\0');
        prop_assert_eq!(check_path(&path).is_ok(), is_plain);
        prop_assert_eq!(take([Part::File(Area::Release, path.clone())]).is_ok(), is_plain);
        prop_assert_eq!(take([Part::Alias(path.clone(), "a".into())]).is_ok(), is_plain);
        prop_assert_eq!(take([Part::Alias("a".into(), path.clone())]).is_ok(), is_plain);
        prop_assert_eq!(take([Part::File(Area::Given, path.clone())]).is_ok(), is_plain);
        let is_name = is_plain && plain.len() == 1;
        prop_assert_eq!(take([Part::File(Area::Code, path)]).is_ok(), is_name);
    }

    #[test]
    fn the_hashes_ignore_order_and_chunks(area in area(), files in files(), chunk in 1..9usize) {
        let reversed = parts(area, files.iter().rev(), chunk);
        prop_assert_eq!(take(parts(area, &files, 100))?, take(reversed)?);
    }

    #[test]
    fn the_hashes_cover_every_name_and_byte(area in area(), files in files(), more: u8) {
        let digests = |files: &Files| {
            let contents = take(parts(area, files, 100)).unwrap();
            (contents.code_digest(), contents.given_digest())
        };
        for (name, bytes) in &files {
            let (mut longer, mut renamed) = (files.clone(), files.clone());
            longer.get_mut(name).unwrap().push(more);
            renamed.remove(name);
            renamed.insert(format!("{name}c"), bytes.clone());
            prop_assert_ne!(digests(&longer), digests(&files));
            prop_assert_ne!(digests(&renamed), digests(&files));
        }
    }

    #[test]
    fn a_file_cannot_be_given_twice(area in area(), files in files()) {
        let error = take(parts(area, files.iter().chain(files.iter().take(1)), 100)).unwrap_err();
        prop_assert!(error.message.contains("twice"));
    }

    #[test]
    fn a_variable_is_taken_if_an_environment_can_hold_it(
        name in "[a=\0]{0,2}",
        value in "[a=\0]{0,2}",
    ) {
        let fits = matches!(name.as_str(), "a" | "aa") && !value.contains('\0');
        prop_assert_eq!(take([Part::Variable(name, value)]).is_ok(), fits);
    }
}

#[test]
fn data_belongs_to_the_file_just_before_it() {
    let (file, data) = (Part::File(Area::Code, "a".into()), Part::Data(vec![1].into()));
    take([file.clone(), data.clone()]).unwrap();
    take([data.clone()]).unwrap_err();
    take([file, Part::Variable("A".into(), "1".into()), data]).unwrap_err();
}

#[test]
fn entries_stop_at_the_limit() {
    let mut inventory = ContentsHasher::default();
    let mut add = |number: usize| inventory.add(&Part::Alias(number.to_string(), "a".into()));
    (0..MAX_ENTRIES).try_for_each(&mut add).unwrap();
    add(MAX_ENTRIES).unwrap_err();
}

#[test]
fn paths_stop_at_the_limit() {
    let path = |length: usize| "abc/".repeat(250) + &"a".repeat(length - 1000);
    check_path(&path(1024)).unwrap();
    assert!(check_path(&path(1025)).unwrap_err().message.contains("1024 bytes"));
}
