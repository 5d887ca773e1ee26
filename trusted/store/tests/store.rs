//! The sealed store alone, over a real sealed folder whose files and answers the tests choose.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use donjon_host::launcher::{Quota, SealedFolder};
use donjon_platforms::LauncherLink;
use donjon_protocol::control::{Ask, MAX_CONTROL_MESSAGE, Reply};
use donjon_protocol::crypto::{Nonce, Secret};
use donjon_protocol::encoding::{frame, read_frame};
use donjon_protocol::fault::{Fault, FaultKind};
use donjon_protocol::identity::{Identity, Kind, Limits, Platform, Unlock};
use donjon_protocol::state::StoreKey;
use donjon_store::{Sealed, Store};
use rustix::io::Errno;
use tempfile::TempDir;

const SECTOR: usize = 512;
const JOURNAL: &str = "journal";

/// A copy of the sealed folder, such as a host can keep and put back later.
#[derive(Clone)]
struct Snapshot(BTreeMap<String, Vec<u8>>);

impl Snapshot {
    fn of(folder: &Path) -> Self {
        let files = fs::read_dir(folder).unwrap().map(Result::unwrap);
        let files =
            files.map(|it| (it.file_name().into_string().unwrap(), fs::read(it.path()).unwrap()));
        // The spare file for the next root is blank, and no part of the state.
        Self(files.filter(|(name, _)| name != "draft.tmp").collect())
    }

    fn put_into(&self, folder: &Path) {
        self.0.iter().for_each(|(name, bytes)| fs::write(folder.join(name), bytes).unwrap());
    }

    fn edited(&self, file: &str, edit: impl FnOnce(&mut Vec<u8>)) -> Self {
        let mut copy = self.clone();
        edit(copy.0.get_mut(file).unwrap());
        copy
    }
}

struct Disk {
    folder: TempDir,
    sealed_folder: Arc<Mutex<SealedFolder>>,
    /// The next write is made, and reported as failed.
    denies_write: Arc<AtomicBool>,
    /// What the host has kept of the last root that it denied.
    denied_root: Arc<Mutex<Vec<u8>>>,
    host: Arc<LauncherLink>,
    identity: Identity,
    key: StoreKey,
}

impl Disk {
    /// With a new store that holds `records`.
    fn with(records: &[&str]) -> (Self, Store) {
        let folder = TempDir::new().unwrap();
        let sealed_folder =
            Arc::new(Mutex::new(SealedFolder::open(folder.path(), Quota::unlimited()).unwrap()));
        let (denies_write, (ours, theirs)) = (Arc::default(), UnixStream::pair().unwrap());
        let denied_root = Arc::default();
        let shared = (sealed_folder.clone(), Arc::clone(&denies_write), Arc::clone(&denied_root));
        std::thread::spawn(move || serve(theirs, &shared.0, &shared.1, &shared.2));

        let (host, identity) = (Arc::new(LauncherLink::over(ours.into())), identity());
        let key = StoreKey { salt: Nonce::random(), key: Secret::random() };
        let store = Store::create(&host, &identity, &key, None).unwrap();
        records.iter().for_each(|record| append(&store, record));
        (Self { folder, sealed_folder, denies_write, denied_root, host, identity, key }, store)
    }

    fn open(&self) -> Result<Store, Fault> {
        Sealed::find(&self.host, &self.identity)?.expect("a store").open(self.key.key.clone())
    }

    fn boot_from(&mut self, files: &Snapshot) -> Result<Store, Fault> {
        self.folder = TempDir::new().unwrap();
        files.put_into(self.folder.path());
        *self.sealed_folder.lock().unwrap() =
            SealedFolder::open(self.folder.path(), Quota::unlimited()).unwrap();
        self.open()
    }

    fn snapshot(&self) -> Snapshot {
        Snapshot::of(self.folder.path())
    }

    fn path(&self, file: &str) -> PathBuf {
        self.folder.path().join(file)
    }

    fn journal_file(&self) -> String {
        self.snapshot().0.into_keys().find(|file| file != "root").unwrap()
    }
}

fn serve(
    mut socket: UnixStream,
    sealed_folder: &Mutex<SealedFolder>,
    denies_write: &AtomicBool,
    denied_root: &Mutex<Vec<u8>>,
) {
    while let Ok(ask) = read_frame(&socket, MAX_CONTROL_MESSAGE) {
        let denied = matches!(ask, Ask::Write { .. } | Ask::Replace { .. })
            && denies_write.swap(false, SeqCst);
        if let (true, Ask::Replace { bytes, .. }) = (denied, &ask) {
            *denied_root.lock().unwrap() = bytes.to_vec();
        }
        let reply = match sealed_folder.lock().unwrap().serve(ask) {
            _ if denied => Reply::Failed { errno: Errno::IO.raw_os_error() },
            Err(error) => Reply::Failed { errno: error.raw_os_error().unwrap() },
            Ok(reply) => reply,
        };
        socket.write_all(&frame(&reply)).unwrap();
    }
}

fn identity() -> Identity {
    Identity {
        kind: Kind::Beam,
        platform: Platform::Process,
        owner: Secret::random().public_key(),
        name: "app".parse().ok(),
        tree: Default::default(),
        runtime: String::new(),
        limits: Limits::default(),
        pin: None,
        unlock: Unlock::Owner,
        coordinator: None,
    }
}

fn append(store: &Store, record: &str) {
    store.append(JOURNAL, record.as_bytes()).unwrap();
}

fn records(store: &Store) -> Vec<String> {
    store.read(JOURNAL).map(|record| String::from_utf8(record.unwrap()).unwrap()).collect()
}

fn set(store: &Store, value: &str) -> Result<(), Fault> {
    store.commit(|change| {
        change.set("value", &value.to_owned());
        Ok(())
    })
}

#[track_caller]
fn assert_refused<T>(result: Result<T, Fault>, words: &str) {
    let fault = result.err().unwrap_or_else(|| panic!("accepted, where `{words}` was due"));
    assert!(fault.kind == FaultKind::State && fault.message.contains(words), "{fault:?}");
}

#[test]
fn a_torn_last_record_is_dropped_and_nothing_else() {
    let (mut disk, store) = Disk::with(&["one", "two"]);
    let (start, long) = (store.size(JOURNAL) as usize, "x".repeat(3 * SECTOR));
    let seen = store.witness().unwrap();
    append(&store, &long);
    let (end, whole, file) = (store.size(JOURNAL) as usize, disk.snapshot(), disk.journal_file());
    assert_eq!(records(&disk.open().unwrap()), ["one", "two", &long]);

    let sectors = (end - start) / SECTOR;
    let with_holes = (1..1 << sectors).map(|lost: u32| {
        whole.edited(&file, |bytes| {
            let written = bytes[start..end].chunks_mut(SECTOR).enumerate();
            written.filter(|(index, _)| lost >> index & 1 == 1).for_each(|(_, it)| it.fill(0));
        })
    });
    let cut_at = |length| whole.edited(&file, |bytes| bytes.truncate(length));
    for torn in with_holes.chain((start..end).step_by(SECTOR / 2).map(cut_at)) {
        let store = disk.boot_from(&torn).unwrap();
        assert_eq!(records(&store), ["one", "two"]);
        store.check(&seen).unwrap();
        append(&store, "three");
        assert_eq!(records(&disk.open().unwrap()), ["one", "two", "three"]);
    }
    assert_refused(disk.boot_from(&cut_at(start - SECTOR)), "is cut short");
}

#[test]
fn every_flipped_byte_is_refused() {
    // One record that the root counts, two that follow it, and the space set aside for more.
    let (disk, store) = Disk::with(&["counted"]);
    set(&store, "a value").unwrap();
    append(&store, &"x".repeat(SECTOR));
    append(&store, "last");

    for (name, bytes) in disk.snapshot().0 {
        let file = File::options().write(true).open(disk.path(&name)).unwrap();
        for (offset, byte) in (0..).zip(bytes) {
            file.write_all_at(&[byte ^ 1 << (offset % 8)], offset).unwrap();
            assert_refused(disk.open(), &format!("`{name}` is damaged"));
            file.write_all_at(&[byte], offset).unwrap();
        }
    }
    assert_eq!(records(&disk.open().unwrap()).len(), 3);
}

#[test]
fn a_denied_append_cannot_pass_for_the_acknowledged_one() {
    let (mut disk, store) = Disk::with(&["one"]);
    store.witness().unwrap();
    disk.denies_write.store(true, SeqCst);
    store.append(JOURNAL, b"denied").unwrap_err();
    let (kept, file) = (disk.snapshot(), disk.journal_file());
    append(&store, "acknowledged");
    let (seen, honest) = (store.witness().unwrap(), disk.snapshot());

    let store = disk.boot_from(&kept).unwrap();
    assert_eq!(records(&store), ["one", "denied"]);
    assert_refused(store.check(&seen), "older copy");

    let store = disk.boot_from(&honest.edited(&file, |it| it.clone_from(&kept.0[&file]))).unwrap();
    assert_eq!(records(&store), ["one"]);
    assert_refused(store.check(&seen), "older copy");

    let store = disk.boot_from(&honest).unwrap();
    assert_eq!(records(&store), ["one", "acknowledged"]);
    store.check(&seen).unwrap();
}

#[test]
fn a_denied_commit_cannot_pass_for_the_acknowledged_one() {
    let (mut disk, store) = Disk::with(&[]);
    store.witness().unwrap();
    disk.denies_write.store(true, SeqCst);
    set(&store, "denied").unwrap_err();
    let kept = disk.snapshot().edited("root", |it| *it = disk.denied_root.lock().unwrap().clone());
    set(&store, "acknowledged").unwrap();
    let seen = store.witness().unwrap();
    disk.open().unwrap().check(&seen).unwrap();

    let store = disk.boot_from(&kept).unwrap();
    assert_eq!(store.value::<String>("value").unwrap(), "denied");
    assert_refused(store.check(&seen), "older copy");
}

#[test]
fn two_forks_cannot_be_mixed() {
    let (mut disk, _) = Disk::with(&["common"]);
    let (base, file) = (disk.snapshot(), disk.journal_file());
    let [(left_early, left, left_seen), (_, right, right_seen)] = ["left", "right"].map(|side| {
        let store = disk.boot_from(&base).unwrap();
        (0..2).for_each(|_| append(&store, side));
        let before_the_root_counts_them = disk.snapshot();
        let seen = store.witness().unwrap();
        (before_the_root_counts_them, disk.snapshot(), seen)
    });
    let with_right_from = |left: &Snapshot, offset: usize| {
        left.edited(&file, |bytes| bytes[offset..].copy_from_slice(&right.0[&file][offset..]))
    };

    assert_refused(disk.boot_from(&with_right_from(&left, 0)), "from another copy");
    assert_refused(disk.boot_from(&with_right_from(&left, 2 * SECTOR)), "is damaged");
    assert_refused(disk.boot_from(&with_right_from(&left_early, 2 * SECTOR)), "is damaged");
    assert_eq!(records(&disk.boot_from(&with_right_from(&left_early, 0)).unwrap()), ["common"]);

    let store = disk.boot_from(&left).unwrap();
    assert_eq!(records(&store), ["common", "left", "left"]);
    store.check(&left_seen).unwrap();
    assert_refused(store.check(&right_seen), "older copy");
}

#[test]
fn a_commit_that_the_host_denies_but_makes_is_taken_back() {
    let (disk, store) = Disk::with(&[]);
    set(&store, "granted").unwrap();
    disk.denies_write.store(true, SeqCst);
    set(&store, "revoked").unwrap_err();
    assert_eq!(disk.open().unwrap().value::<String>("value").unwrap(), "granted");
}

#[test]
fn the_records_of_an_extension_count_together_or_not_at_all() {
    let (disk, store) = Disk::with(&["one"]);
    let mut extension = store.extend(JOURNAL).unwrap();
    extension.push(&store, "two").unwrap();
    disk.denies_write.store(true, SeqCst);
    extension.push(&store, &"refused".repeat(SECTOR)).unwrap_err();
    extension.push(&store, "three").unwrap();
    set(&store, "another change").unwrap();
    assert_eq!(records(&disk.open().unwrap()), ["one"]);

    extension.commit(&store).unwrap();
    append(&store, "four");
    assert_eq!(records(&disk.open().unwrap()), ["one", "two", "three", "four"]);
}
