//! Snapshots: taking, reading, rolling back and dropping.

use std::fs;
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::path::Path;

use donjon_protocol::fault::FaultKind;
use donjon_protocol::workload::SET_ASIDE;
use donjon_test_needs::needs;
use donjon_tests::{Random, eventually};

use crate::listing::{Listing, list, list_inodes};
use crate::power::Power;
use crate::rig::{Disk, MB, Mounted, pattern};

fn scramble(root: &Path, random: &mut Random) {
    for _ in 0..60 {
        let mut path = || {
            root.join(
                random.pick(&["", "", "a/", "b/", "a/b/"]).to_string()
                    + *random.pick(&["a", "b", "c", "d"]),
            )
        };
        let (one, other) = (path(), path());
        let open = || fs::File::options().create(true).truncate(false).write(true).open(&one);
        let (offset, length) = (random.below(300_000) as u64, random.below(60_000));
        let _ = match random.below(12) {
            0 => fs::create_dir(&one),
            1 => fs::remove_file(&one).or_else(|_| fs::remove_dir(&one)),
            2 => fs::rename(&one, other),
            3 => symlink("no/such", &one),
            4 => open().and_then(|it| it.set_len(offset)),
            5 => {
                fs::set_permissions(&one, fs::Permissions::from_mode(0o700 | length as u32 & 0o77))
            }
            _ => open().and_then(|it| it.write_all_at(&pattern(length, length), offset)),
        };
    }
}

fn read(mounted: &Mounted, id: u32) -> Listing {
    mounted.volume.show_snapshot(Some(id));
    list(&mounted.path(SET_ASIDE))
}

#[needs(root, fuse)]
#[test]
fn each_snapshot_stays_as_it_was_whatever_becomes_of_the_folder_and_the_others() {
    let disk = Disk::with_quota(24 << 20);
    let (mut mounted, mut random, mut kept) = (disk.boot(), Random(1), Vec::new());
    let mut counts = [0; 4];
    for round in 0..60 {
        scramble(&mounted.root, &mut random);
        let (choice, which) = (random.below(7), random.below(kept.len().max(1)));
        match choice {
            _ if kept.len() < 2 || choice > 3 && kept.len() < 5 => {
                let listings = (list(&mounted.root), list_inodes(&mounted.root));
                kept.push((mounted.volume.take_snapshot().unwrap(), listings));
            }
            0 => {
                mounted.volume.revert(kept[which].0.id).unwrap();
                assert_eq!((list(&mounted.root), list_inodes(&mounted.root)), kept[which].1);
            }
            1 => mounted = mounted.restart(&disk),
            2 => (0..8).for_each(|_| mounted.churn()),
            _ => mounted.volume.drop_snapshot(kept.remove(which).0.id).unwrap(),
        }
        counts[choice.min(3)] += 1;
        assert!(mounted.volume.snapshots().iter().eq(kept.iter().map(|it| &it.0)));
        for (snapshot, (listing, _)) in &kept {
            assert_eq!(read(&mounted, snapshot.id), *listing, "round {round}");
        }
    }
    assert!(counts.iter().all(|count| *count > 3), "{counts:?}");
}

#[needs(root, fuse)]
#[test]
fn a_snapshot_costs_only_what_changes_and_dropping_it_frees_that() {
    let disk = Disk::new();
    let mounted = disk.boot();
    fs::write(mounted.path("large"), pattern(1, 16 * MB)).unwrap();
    let snapshot = mounted.volume.take_snapshot().unwrap();
    assert!(disk.quota.used() < 20 << 20);
    fs::remove_file(mounted.path("large")).unwrap();
    let mounted = mounted.restart(&disk);
    assert_eq!(read(&mounted, snapshot.id).len(), 1);
    drop(mounted);

    let mounted = disk.boot();
    mounted.volume.drop_snapshot(snapshot.id).unwrap();
    eventually("its space is free", || (disk.quota.used() < MB as u64).then_some(()));
    assert_eq!(mounted.volume.revert(snapshot.id).unwrap_err().kind, FaultKind::Missing);
    let refusal = (0..100).find_map(|_| mounted.volume.take_snapshot().err()).unwrap();
    assert!(
        refusal.message.contains("64 snapshots") && mounted.volume.snapshots()[0].id > snapshot.id
    );
}

#[needs(root, fuse)]
#[test]
fn after_a_power_cut_a_revert_is_whole_or_not_begun_and_keeps_the_later_snapshot() {
    let mut disk = Disk::with_quota(16 << 20);
    let mounted = disk.boot();
    let write = |seed| {
        let path = |index| mounted.path(format!("{index:0>200}"));
        (seed..seed + 150).for_each(|index| fs::write(path(index), pattern(seed, 5000)).unwrap());
        (list(&mounted.root), mounted.volume.take_snapshot().unwrap().id)
    };
    let [(old, first), (new, second)] = [0, 50].map(write);
    drop(mounted);
    let (before, mut outcomes) = (disk.files(), [0; 2]);
    for writes in (0..).step_by(3) {
        disk.put(&before);
        let power = Power::fails_after(&disk, writes);
        let is_done = disk.boot_with(MB).and_then(|it| it.volume.revert(first)).is_ok();
        disk.put(&power.cut(&mut Random(writes as u64)));
        let mounted = disk.boot();
        let found = list(&mounted.root);
        assert!(found == old || !is_done && found == new, "{writes}");
        assert!(read(&mounted, first) == old && read(&mounted, second) == new, "{writes}");
        outcomes[usize::from(found == old)] += 1;
        if is_done {
            break;
        }
    }
    assert!(outcomes[0] > 0 && outcomes[1] > 1, "{outcomes:?}");
}

#[needs(root, fuse)]
#[test]
fn without_room_for_a_copy_a_revert_drops_the_later_snapshot_and_is_whole_or_not_begun() {
    let mut disk = Disk::with_quota(8 << 20);
    let mounted = disk.boot();
    let [first, _] = [1, 2].map(|seed| {
        fs::write(mounted.path("large"), pattern(seed, 5 * MB / 2)).unwrap();
        mounted.volume.take_snapshot().unwrap()
    });
    drop(mounted);
    let (before, mut random) = (disk.files(), Random(0));
    // The cuts after which the revert was not begun, and those after which it was whole.
    let mut cuts = [0; 2];
    // The number of writes varies from one revert to the next, so one sweep can miss the few cuts
    // that come after the commit.
    for _ in 0..20 {
        for writes in 0.. {
            disk.put(&before);
            let power = Power::fails_after(&disk, writes);
            let is_done = disk.boot_with(MB).and_then(|it| it.volume.revert(first.id)).is_ok();
            disk.put(&power.cut(&mut random));
            let mounted = disk.boot();
            let is = |seed| fs::read(mounted.path("large")).unwrap() == pattern(seed, 5 * MB / 2);
            assert!(is(1) || !is_done && is(2), "{writes}");
            if is_done {
                assert_eq!(mounted.volume.snapshots(), [first]);
                break;
            }
            cuts[usize::from(is(1))] += 1;
        }
        if cuts[1] > 0 {
            break;
        }
    }
    assert!(cuts[0] > 0 && cuts[1] > 0, "{cuts:?}");
}

#[needs(root, fuse)]
#[test]
fn an_expendable_snapshot_does_not_keep_deleting_from_freeing_a_full_disk() {
    let disk = Disk::with_quota(16 << 20);
    let mounted = disk.boot();
    fs::write(mounted.path("old"), pattern(1, 8 * MB)).unwrap();
    let snapshot = mounted.volume.take_snapshot().unwrap();
    fs::remove_file(mounted.path("old")).unwrap();
    fs::write(mounted.path("new"), pattern(2, 8 * MB)).unwrap_err();
    mounted.volume.set_expendable(vec![snapshot.id]);
    fs::write(mounted.path("new"), pattern(2, 8 * MB)).unwrap();
    assert!(mounted.volume.snapshots().is_empty());
    assert!(mounted.log.lock().iter().any(|line| line.contains("a snapshot of earlier data")));
}

#[needs(root, fuse)]
#[test]
fn a_snapshot_that_is_shown_can_be_read_and_not_changed() {
    let disk = Disk::new();
    let (mounted, mut random) = (disk.boot(), Random(2));
    let shown = mounted.path(SET_ASIDE);
    for _ in 0..3 {
        (0..5).for_each(|_| scramble(&mounted.root, &mut random));
        fs::write(mounted.path("file"), pattern(random.below(100), 10)).unwrap();
        let (then, snapshot) = (list(&mounted.root), mounted.volume.take_snapshot().unwrap());
        scramble(&mounted.root, &mut random);
        assert!(!shown.exists());
        mounted.volume.show_snapshot(Some(snapshot.id));
        fs::write(shown.join("file"), "x").unwrap_err();
        fs::write(shown.join("other"), "x").unwrap_err();
        fs::remove_file(shown.join("file")).unwrap_err();
        fs::rename(shown.join("file"), mounted.path("taken")).unwrap_err();
        fs::hard_link(shown.join("file"), mounted.path("taken")).unwrap_err();
        assert_eq!(list(&shown), then);
        mounted.volume.show_snapshot(None);
    }
}
