use std::collections::BTreeMap;
use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;

use donjon_guest::disk::StateDisk;
use donjon_protocol::control::{Ask, Reply};
use donjon_protocol::crypto::Nonce;
use proptest::collection::vec;
use proptest::prelude::*;

use crate::support::seeded;

const SECOND_SLOT: u64 = 8 << 20;

fn blank() -> File {
    let device = tempfile::tempfile_in("/dev/shm").unwrap();
    device.set_len(40 << 20).unwrap();
    device
}

fn open(device: &File) -> StateDisk {
    StateDisk::open(device.try_clone().unwrap()).unwrap()
}

/// Without the zeros at each file's end, since the disk may write some ahead.
fn contents(disk: &mut StateDisk) -> BTreeMap<String, Vec<u8>> {
    let Ok(Reply::Names(names)) = disk.serve(Ask::List) else { panic!("no list") };
    let read = |file: String| {
        let ask = Ask::Read { file: file.clone(), offset: 0, length: u32::MAX };
        let Ok(Reply::Bytes(bytes)) = disk.serve(ask) else { panic!("{file} cannot be read") };
        (file, trimmed(&bytes))
    };
    names.into_iter().map(read).collect()
}

fn trimmed(bytes: &[u8]) -> Vec<u8> {
    bytes[..bytes.iter().rposition(|it| *it != 0).map_or(0, |last| last + 1)].into()
}

fn replace_root(disk: &mut StateDisk, text: &str) {
    disk.serve(Ask::Replace { file: "root".into(), bytes: text.as_bytes().to_vec().into() })
        .unwrap();
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn it_holds_what_it_has_acknowledged_through_any_reboot(
        steps in vec((0..5, "[abc]", 0..700_000usize, 0..400_000usize, 1..=255u8), 1..25),
    ) {
        let device = blank();
        let (mut disk, mut model) = (open(&device), BTreeMap::<String, Vec<u8>>::new());
        let space = disk.space();
        for (step, file, offset, length, fill) in steps {
            let (name, bytes, exists) = (file.clone(), vec![fill; length].into(), model.contains_key(&file));
            let ask = match step {
                0 => {
                    model.entry(name).or_default().resize(offset, 0);
                    Ask::Truncate { file, length: offset as u64 }
                }
                1 if exists => {
                    let held = model.entry(name).or_default();
                    held.resize(held.len().max(offset + length), 0);
                    held[offset..][..length].fill(fill);
                    Ask::Write { file, offset: offset as u64, bytes, sync: true }
                }
                2 if model.remove(&name).is_some() => Ask::Remove { file },
                3 => {
                    disk = open(&device);
                    Ask::List
                }
                _ => {
                    model.insert(name, vec![fill; length]);
                    Ask::Replace { file, bytes }
                }
            };
            disk.serve(ask).unwrap();
        }
        model.values_mut().for_each(|it| *it = trimmed(it));
        prop_assert!(contents(&mut disk) == model && contents(&mut open(&device)) == model);
        disk.clear().unwrap();
        prop_assert_eq!(disk.space(), space);
    }
}

#[test]
fn either_copy_of_the_table_may_be_damaged_but_not_both() {
    for slots in [&[0][..], &[SECOND_SLOT], &[0, SECOND_SLOT]] {
        let device = blank();
        replace_root(&mut open(&device), "kept");
        slots.iter().for_each(|slot| device.write_all_at(b"damage", slot + 50).unwrap());
        match StateDisk::open(device) {
            Ok(mut disk) => {
                assert_eq!((slots.len(), &*contents(&mut disk)["root"]), (1, &b"kept"[..]))
            }
            Err(failure) => assert!(slots.len() == 2 && failure.to_string().contains("is damaged")),
        }
    }
}

#[test]
fn a_full_disk_still_takes_a_new_root() {
    let mut disk = open(&blank());
    let mut grow = |length| disk.serve(Ask::Truncate { file: "large".into(), length });
    grow(16 << 20).unwrap();
    assert_eq!(grow((16 << 20) + 1).unwrap_err().kind(), ErrorKind::StorageFull);
    (0..100).for_each(|_| replace_root(&mut disk, "again"));
}

#[test]
fn a_restore_takes_effect_whole_or_not_at_all() {
    let (device, id) = (blank(), Nonce::random());
    let mut disk = open(&device);
    replace_root(&mut disk, "old");
    disk.stage("root", b"lost").unwrap();
    replace_root(&mut disk, "still old");
    let mut disk = open(&device);
    assert_eq!(contents(&mut disk), [("root".into(), b"still old".into())].into());

    ["new ", "root"].iter().for_each(|piece| disk.stage("root", piece.as_bytes()).unwrap());
    disk.adopt_staged(id).unwrap();
    let mut disk = open(&device);
    assert_eq!(contents(&mut disk), [("root".into(), b"new root".into())].into());
    assert_eq!(disk.last_restore(), Some(id));
}
