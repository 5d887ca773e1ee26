//! Power cuts: of what the host has not synced, any sectors may be on its disk, in any order.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use donjon_protocol::control::Ask;
use donjon_test_needs::needs;
use donjon_tests::Random;
use parking_lot::Mutex;
use rustix::io::Errno;

use crate::rig::{Disk, Files, MB, pattern};

const SECTOR: usize = 512;

pub struct Power(Arc<Mutex<DiskModel>>);

struct DiskModel {
    safe: Files,
    unsynced: Vec<(String, Unsynced)>,
    writes_left: Option<usize>,
}

#[derive(Clone)]
enum Unsynced {
    Write(usize, Vec<u8>),
    Resize(usize),
    Replace(Vec<u8>),
    Remove,
}

impl Power {
    /// The disk takes `writes` changes, and the power fails in the middle of the next.
    pub fn fails_after(disk: &Disk, writes: usize) -> Self {
        let platter =
            DiskModel { safe: disk.files(), unsynced: Vec::new(), writes_left: Some(writes) };
        Self(Arc::new(Mutex::new(platter))).watch(disk)
    }

    fn watch(self, disk: &Disk) -> Self {
        let seen = self.0.clone();
        disk.intercept(move |ask| seen.lock().follow(ask));
        self
    }

    /// Treats the failure as the launcher's death instead. The next launcher reads what is still
    /// not synced, and the power fails after `writes` more changes.
    fn was_a_kill(self, disk: &mut Disk, writes: usize) -> Self {
        let mut platter = self.0.lock();
        let DiskModel { safe, unsynced, writes_left } = &mut *platter;
        let mut cached = safe.clone();
        unsynced.iter().for_each(|(file, change)| apply(&mut cached, file, change.clone()));
        disk.put(&cached);
        // A launcher starts by syncing the folder's names.
        let is_of_name = |it: &Unsynced| matches!(it, Unsynced::Replace(_) | Unsynced::Remove);
        for (file, change) in unsynced.extract_if(.., |(_, change)| is_of_name(change)) {
            apply(safe, &file, change);
        }
        *writes_left = Some(writes);
        drop(platter);
        self.watch(disk)
    }

    pub fn has_failed(&self) -> bool {
        self.0.lock().writes_left.is_none()
    }

    /// What is on the disk afterwards.
    pub fn cut(self, random: &mut Random) -> Files {
        let DiskModel { safe, unsynced, writes_left } = &mut *self.0.lock();
        *writes_left = None;
        while !unsynced.is_empty() {
            let (file, change) = unsynced.swap_remove(random.below(unsynced.len()));
            match (change, random.below(4)) {
                (_, 0) => {}
                (Unsynced::Write(_, bytes), _) if bytes.is_empty() => {}
                (Unsynced::Write(offset, bytes), how @ (1 | 2)) => {
                    let (first, end) = (offset / SECTOR, offset + bytes.len());
                    let (count, mut at) = (end.div_ceil(SECTOR) - first, offset);
                    let torn = random.below(count);
                    for sector in 0..count {
                        let piece =
                            &bytes[at - offset..end.min((first + sector + 1) * SECTOR) - offset];
                        if if how == 1 {
                            sector < torn
                        } else {
                            sector != torn && random.below(8) > 0
                        } {
                            apply(safe, &file, Unsynced::Write(at, piece.into()));
                        }
                        at += piece.len();
                    }
                }
                (change, _) => apply(safe, &file, change),
            }
        }
        std::mem::take(safe)
    }
}

impl DiskModel {
    fn follow(&mut self, ask: &Ask) -> Result<(), Errno> {
        let left = self.writes_left.ok_or(Errno::IO)?;
        let (file, change, syncs) = match ask {
            Ask::Write { file, offset, bytes, sync } => {
                (file, Unsynced::Write(*offset as usize, bytes.to_vec()), *sync)
            }
            Ask::Truncate { file, length } => (file, Unsynced::Resize(*length as usize), true),
            Ask::Replace { file, bytes } => (file, Unsynced::Replace(bytes.to_vec()), true),
            Ask::Remove { file } => (file, Unsynced::Remove, false),
            _ => return Ok(()),
        };
        self.unsynced.push((file.clone(), change));
        self.writes_left = left.checked_sub(1);
        self.writes_left.ok_or(Errno::IO)?;
        for (file, change) in self.unsynced.extract_if(.., |(other, _)| syncs && other == file) {
            apply(&mut self.safe, &file, change);
        }
        Ok(())
    }
}

fn apply(files: &mut Files, file: &str, change: Unsynced) {
    match change {
        Unsynced::Write(offset, bytes) => {
            files.entry(file.into()).and_modify(|file| write_at(file, offset, &bytes));
        }
        Unsynced::Resize(length) => resize(files.entry(file.into()).or_default(), length),
        Unsynced::Replace(bytes) => _ = files.insert(file.into(), bytes),
        Unsynced::Remove => _ = files.remove(file),
    }
}

/// Unlike `Vec::resize`, it is quick without optimisation.
fn resize(file: &mut Vec<u8>, length: usize) {
    file.truncate(length);
    file.extend_from_slice(&vec![0; length - file.len()]);
}

fn write_at(file: &mut Vec<u8>, offset: usize, bytes: &[u8]) {
    resize(file, file.len().max(offset + bytes.len()));
    file[offset..][..bytes.len()].copy_from_slice(bytes);
}

type Model = BTreeMap<String, Arc<Vec<u8>>>;

/// Makes a change that is one request to the core, first to the model and then to the folder.
fn step(root: &Path, model: &mut Model, random: &mut Random) -> io::Result<()> {
    let [name, other] = [0; 2].map(|_| format!("{:0>100}", random.below(24)));
    let open = || File::options().write(true).open(root.join(&name));
    let Some(contents) = model.get_mut(&name) else {
        model.insert(name.clone(), Arc::default());
        return File::create(root.join(name)).map(drop);
    };
    let (offset, bytes) = match random.below(16) {
        0 => {
            model.remove(&name);
            return fs::remove_file(root.join(name));
        }
        1 => {
            let moved = model.remove(&name).unwrap();
            model.insert(other.clone(), moved);
            return fs::rename(root.join(name), root.join(other));
        }
        2 => {
            let length = random.below(400_000);
            resize(Arc::make_mut(contents), length);
            return open()?.set_len(length as u64);
        }
        3..=5 => (random.below(80) * 4096, 4096 * (1 + random.below(30))),
        6..=9 => (random.below(100) * 4096, 4096),
        _ => (random.below(100) * 4096 + random.below(2000), 1 + random.below(2000)),
    };
    let bytes = pattern(random.below(1 << 30), bytes);
    write_at(Arc::make_mut(contents), offset, &bytes);
    open()?.write_all_at(&bytes, offset as u64)
}

fn cut_the_power(rounds: usize, seed: u64) {
    // So small a disk has many checkpoints, and much cleaning.
    let mut disk = Disk::with_quota(9 << 20);
    let (mut random, mut possible) = (Random(seed), vec![Model::new()]);
    let (mut syncs, mut unsynced_kept) = (0, 0);
    let mut power = Power::fails_after(&disk, 10 + random.below(150));
    for round in 0..=rounds {
        let mounted = disk.boot_with(MB).unwrap();
        let read = |entry: io::Result<fs::DirEntry>| {
            let entry = entry?;
            Ok((entry.file_name().into_string().unwrap(), fs::read(entry.path())?.into()))
        };
        let found =
            fs::read_dir(&mounted.root).and_then(|it| it.map(read).collect::<io::Result<Model>>());
        // Cleaning may already have used up the writes that were left before the power cut.
        if found.is_ok() || !power.has_failed() {
            let mut model = found.unwrap();
            let index = possible.iter().position(|it| *it == model);
            unsynced_kept +=
                index.unwrap_or_else(|| panic!("seed {seed}, round {round}: never so"));
            possible = vec![model.clone()];
            let mut result = Ok(());
            while result.is_ok() {
                result = step(&mounted.root, &mut model, &mut random);
                possible.push(model.clone());
                if result.is_ok() && random.below(6) == 0 {
                    result = File::open(&mounted.root).and_then(|it| it.sync_all());
                    if result.is_ok() {
                        (possible, syncs) = (vec![model.clone()], syncs + 1);
                    }
                }
            }
            assert!(power.has_failed(), "seed {seed}, round {round}: {result:?}");
        }
        drop(mounted);
        let writes = 10 + random.below(150);
        power = if random.below(4) == 0 {
            power.was_a_kill(&mut disk, writes)
        } else {
            disk.put(&power.cut(&mut random));
            Power::fails_after(&disk, writes)
        };
    }
    assert!(syncs > rounds && unsynced_kept > 0, "{syncs} syncs, {unsynced_kept} kept without");
}

#[needs(root, fuse)]
#[test]
fn after_a_power_cut_the_folder_is_as_it_was_at_some_moment_since_the_last_sync() {
    cut_the_power(80, 1);
}

#[needs(root, fuse)]
#[test]
#[ignore = "a soak test"]
fn soak_thousands_of_power_cuts_lose_nothing_that_was_synced() {
    let seed = std::env::var("DONJON_SOAK_SEED").map(|it| it.parse().expect("a whole number"));
    cut_the_power(3000, seed.unwrap_or(std::process::id().into()));
}

#[needs(root, fuse)]
#[test]
fn what_a_large_file_has_lost_does_not_come_back_after_a_power_cut() {
    const SIZE: usize = 12 * MB;
    let mut disk = Disk::new();
    let mounted = disk.boot();
    fs::write(mounted.path("file"), pattern(1, SIZE)).unwrap();
    drop(mounted.restart(&disk));
    let (before, mut were_cut) = (disk.files(), 0);
    // The boot itself syncs the journal.
    for writes in (1..41).step_by(4) {
        disk.put(&before);
        let power = Power::fails_after(&disk, writes);
        let open = |root: &Path| File::options().write(true).open(root.join("file"));
        // With so little memory, the cut takes several checkpoints.
        let mounted = disk.boot_with(MB).unwrap();
        let _ = open(&mounted.root).and_then(|it| it.set_len(100));
        drop(mounted);
        disk.put(&power.cut(&mut Random(writes as u64)));

        let mounted = disk.boot();
        let (file, mut expected) = (open(&mounted.root).unwrap(), pattern(1, SIZE));
        if file.metadata().unwrap().len() == 100 {
            expected.truncate(100);
            resize(&mut expected, SIZE);
            were_cut += 1;
        }
        file.set_len(SIZE as u64).unwrap();
        assert!(fs::read(mounted.path("file")).unwrap() == expected, "{writes}");
    }
    assert!(were_cut > 0);
}

#[needs(root, fuse)]
#[test]
fn a_record_that_a_kill_left_unsynced_survives_a_later_power_cut() {
    let mut disk = Disk::new();
    for seed in 0..8 {
        let power = disk.with_store(|store| {
            store.append("log", b"synced").unwrap();
            let power = Power::fails_after(&disk, 0);
            store.append("log", b"cached").unwrap_err();
            power
        });
        let power = power.was_a_kill(&mut disk, usize::MAX);
        disk.with_store(|store| store.commit(|_| Ok(())).unwrap());
        disk.put(&power.cut(&mut Random(seed)));
        let last = disk.with_store(|store| store.read("log").last());
        assert_eq!(last.unwrap().unwrap(), b"cached");
    }
}
