//! What the host, and an earlier enclave, can do with the segments.

use std::fs;
use std::io;
use std::path::Path;

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use donjon_core::folder::{FolderChange, PATH};
use donjon_protocol::fault::FaultKind;
use donjon_test_needs::needs;
use donjon_tests::{Random, eventually};
use donjon_tree::JOURNAL;
use rustix::io::Errno;

use crate::rig::{Disk, Files, MB, errno, fails, pattern};

const COUNT: usize = 40;
const SIZE: usize = 5000;
/// The sizes of an object's sealed label and of a tag.
const LABEL: usize = 34;
const TAG: usize = 16;

fn name(index: usize) -> String {
    format!("a-telling-name-{index:0>60}")
}

/// Leaves nodes and blocks in segments.
fn write_all(disk: &Disk, seed: usize) {
    let mounted = disk.boot();
    (0..COUNT).for_each(|it| fs::write(mounted.path(name(it)), pattern(seed + it, SIZE)).unwrap());
    let file = fs::File::open(mounted.path(name(0))).unwrap();
    let mut largest = 0;
    eventually("there is a checkpoint", || {
        for _ in 0..100 {
            file.set_modified(std::time::SystemTime::now()).and_then(|()| file.sync_all()).unwrap();
            if mounted.store.size(JOURNAL)
                < std::mem::replace(&mut largest, mounted.store.size(JOURNAL))
            {
                return Some(());
            }
        }
        None
    });
}

/// Leaves no garbage, which nothing would read. Writes through the kernel would make some whenever
/// a checkpoint falls between them, so the files come as a journal of paths, in one conversion.
fn write_only_live(disk: &Disk) {
    let files = (0..COUNT).flat_map(|index| {
        let path = Path::new(PATH).join(name(index));
        [
            FolderChange::Resize(path.clone(), 0),
            FolderChange::Write(path, 0, pattern(index, SIZE).into()),
        ]
    });
    disk.append(&Vec::from_iter(files));
    drop(disk.boot());
    disk.with_store(|store| {
        let (tree, strays) = store.open_tree(&store.segment_files(), MB).unwrap();
        assert!(tree.candidates().all(|segment| segment.live == segment.size));
        assert!(strays.iter().all(|file| file.contains("reserve")));
    });
}

fn check_all(root: &Path, seed: usize) -> io::Result<()> {
    assert_eq!(fs::read_dir(root)?.collect::<io::Result<Vec<_>>>()?.len(), COUNT);
    (0..COUNT).try_for_each(|index| {
        assert!(fs::read(root.join(name(index)))? == pattern(seed + index, SIZE));
        Ok(())
    })
}

fn segments(files: &Files) -> Vec<String> {
    files
        .keys()
        .filter(|file| file.starts_with("volume-") && !file.contains("reserve"))
        .cloned()
        .collect()
}

/// Either the boot or a read fails, and names the file.
#[track_caller]
fn assert_refused(disk: &mut Disk, files: &Files, words: &str) {
    disk.put(files);
    let fault = disk.boot_with(MB).map_or_else(
        |fault| fault,
        |mounted| {
            assert_eq!(check_all(&mounted.root, 0).map_err(errno), Err(Errno::IO), "{words}");
            assert!(mounted.log.lock()[0].contains(words));
            mounted.volume.failure().unwrap()
        },
    );
    assert!(fault.kind == FaultKind::State && fault.message.contains(words), "{fault}");
}

#[needs(root, fuse)]
#[test]
fn the_host_sees_no_name_and_no_byte() {
    let disk = Disk::with_quota(4 << 20);
    write_only_live(&disk);
    let files = disk.files();
    assert_eq!(segments(&files).len(), 5);
    let shows = |text: &[u8]| files.values().any(|it| it.windows(text.len()).any(|it| it == text));
    assert!(shows(b"sealed root") && !shows(b"telling-name") && !shows(&pattern(0, 32)));
}

#[needs(root, fuse)]
#[test]
fn a_segment_that_is_flipped_cut_missing_or_swapped_is_named() {
    let mut disk = Disk::with_quota(4 << 20);
    write_only_live(&disk);
    let (whole, mut random) = (disk.files(), Random(1));
    let names = segments(&whole);
    for (index, file) in names.iter().enumerate() {
        let mut edited = |words: &str, edit: &mut dyn FnMut(&mut Vec<u8>)| {
            let mut files = whole.clone();
            edit(files.get_mut(file).unwrap());
            files.retain(|name, bytes| name != file || !bytes.is_empty());
            assert_refused(&mut disk, &files, &format!("`{file}` {words}"));
        };
        let length = whole[file].len();
        for offset in [0, LABEL - 1, LABEL, length - 1]
            .into_iter()
            .chain((0..6).map(|_| random.below(length)))
        {
            edited("is damaged", &mut |bytes| bytes[offset] ^= 1);
        }
        edited("is cut short", &mut |bytes| bytes.truncate(length - 1));
        edited("is missing", &mut Vec::clear);
        edited("is damaged", &mut |bytes| bytes.rotate_left(LABEL + 4096 + TAG));
        let other = &whole[&names[(index + 1) % names.len()]];
        edited("is damaged", &mut |bytes| {
            bytes.iter_mut().zip(other).for_each(|(it, other)| *it = *other)
        });
    }
    disk.put(&whole);
    check_all(&disk.boot().root, 0).unwrap();
}

#[needs(root, fuse)]
#[test]
fn a_damaged_file_costs_no_other_and_can_be_deleted() {
    let mut disk = Disk::new();
    let mounted = disk.boot();
    fs::write(mounted.path("hit"), pattern(1, MB)).unwrap();
    fs::write(mounted.path("spared"), pattern(2, MB)).unwrap();
    drop(mounted.restart(&disk));
    let mut files = disk.files();
    let file = segments(&files).into_iter().max_by_key(|it| files[it].len()).unwrap();
    files.get_mut(&file).unwrap()[100] ^= 1;
    disk.put(&files);

    let mounted = disk.boot();
    fails(fs::read(mounted.path("hit")), Errno::IO);
    fs::remove_file(mounted.path("hit")).unwrap();
    assert!(fs::read(mounted.restart(&disk).path("spared")).unwrap() == pattern(2, MB));
}

#[needs(root, fuse)]
#[test]
fn the_owners_mark_covers_each_sync() {
    let mut disk = Disk::new();
    let mounted = disk.boot();
    let (mut copies, mut marks) = (Vec::new(), Vec::new());
    // Small writes that a record carries, a large one that goes to a segment, and a checkpoint.
    for size in [10, 10, MB, 10, 0, 10] {
        fs::write(mounted.path("file"), pattern(size, size)).unwrap();
        if size == 0 {
            mounted.churn();
        }
        mounted.volume.sync().unwrap();
        marks.push(mounted.store.witness().unwrap());
        copies.push(disk.files());
    }
    drop(mounted);
    for (age, copy) in copies.iter().enumerate() {
        disk.put(copy);
        let accepted =
            disk.with_store(|store| marks.iter().take_while(|it| store.check(it).is_ok()).count());
        assert_eq!(accepted, age + 1);
    }
}

#[needs(root, fuse)]
#[test]
fn two_boots_from_one_copy_share_no_key_stream_and_cannot_be_mixed() {
    let mut disk = Disk::with_quota(4 << 20);
    write_all(&disk, 1);
    let origin = disk.files();
    let [(mut mixed, one), (_, other)] = [0; 2].map(|_| {
        disk.put(&origin);
        write_all(&disk, 0);
        let files = disk.files();
        // Neither has gone on with a segment of the origin's.
        let is_unchanged = |file: &String| origin.get(file).is_none_or(|it| *it == files[file]);
        assert!(segments(&files).iter().all(is_unchanged));
        let mut new = files.clone();
        new.retain(|file, _| !origin.contains_key(file));
        (files, new)
    });
    let starts = |files: &Files| {
        Vec::from_iter(segments(files).iter().map(|it| files[it][LABEL..][..16].to_vec()))
    };
    assert!(starts(&one).iter().all(|start| !starts(&other).contains(start)));

    let largest =
        |files: &Files| segments(files).into_iter().max_by_key(|it| files[it].len()).unwrap();
    let file = largest(&one);
    mixed.insert(file.clone(), other[&largest(&other)].clone());
    assert_refused(&mut disk, &mixed, &file);
}

/// Every byte string in the tree's journal that could be a key.
fn keys(disk: &Disk) -> Vec<LessSafeKey> {
    let records = disk.with_store(|store| Vec::from_iter(store.read(JOURNAL).map(Result::unwrap)));
    let strings = records.iter().flat_map(|it| it.windows(34)).filter(|it| it[..2] == [0x58, 32]);
    strings.map(|it| LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &it[2..]).unwrap())).collect()
}

fn nonce(offset: u8) -> Nonce {
    Nonce::assume_unique_for_key(std::array::from_fn(|index| if index == 0 { offset } else { 0 }))
}

/// The key and the body of a segment's first object.
fn first_object<'a>(keys: &'a [LessSafeKey], segment: &[u8]) -> Option<(&'a LessSafeKey, Vec<u8>)> {
    keys.iter().find_map(|key| {
        let mut label = segment[..LABEL].to_vec();
        let label = key.open_in_place(nonce(0), Aad::empty(), &mut label).ok()?;
        let length = usize::from(u16::from_le_bytes([label[16], label[17]]));
        let mut body = segment[LABEL..][..length + TAG].to_vec();
        Some((
            key,
            key.open_in_place(nonce(LABEL as u8), Aad::empty(), &mut body).unwrap().to_vec(),
        ))
    })
}

#[needs(root, fuse)]
#[test]
fn after_an_upgrade_the_earlier_enclave_can_forge_nothing_and_read_nothing_new() {
    let mut disk = Disk::with_quota(4 << 20);
    write_only_live(&disk);
    let (known, before) = (keys(&disk), disk.files());
    disk.rekey();
    let upgraded = disk.files();
    for file in segments(&before) {
        assert!(upgraded[&file] == before[&file], "a segment is not copied");
        let (key, mut body) = first_object(&known, &before[&file]).unwrap();
        *body.last_mut().unwrap() ^= 1;
        key.seal_in_place_append_tag(nonce(LABEL as u8), Aad::empty(), &mut body).unwrap();
        let mut forged = upgraded.clone();
        forged.get_mut(&file).unwrap()[LABEL..][..body.len()].copy_from_slice(&body);
        assert_refused(&mut disk, &forged, &format!("`{file}` is damaged"));
    }

    disk.put(&upgraded);
    check_all(&disk.boot().root, 0).unwrap();
    write_all(&disk, 1);
    let (after, current) = (disk.files(), keys(&disk));
    let new = Vec::from_iter(segments(&after).into_iter().filter(|it| !before.contains_key(it)));
    assert!(new.iter().any(|file| first_object(&current, &after[file]).is_some()));
    assert!(new.iter().all(|file| first_object(&known, &after[file]).is_none()));
}
