//! The bundle's disk, in the hands of the host.

use std::fs;

use donjon_guest::bundle::unpack;
use donjon_protocol::bundle_disk::BundleIndex;
use donjon_protocol::crypto::Digest;

const DISK: &[u8] = b"firstsecond";

fn index() -> BundleIndex {
    let files = [("core", 5), ("lib/empty", 0), ("lib/a/b", 6)];
    BundleIndex { files: files.map(|it| (it.0.into(), it.1)).into(), digest: Digest::of(DISK) }
}

#[test]
fn the_files_are_those_of_the_index_whatever_follows_them() {
    let folder = tempfile::tempdir().unwrap();
    unpack(&index(), &*[DISK, b"more"].concat(), folder.path()).unwrap();
    let read = |name| fs::read_to_string(folder.path().join(name)).unwrap();
    assert_eq!(["core", "lib/empty", "lib/a/b"].map(read), ["first", "", "second"]);
}

#[test]
fn a_disk_with_any_byte_changed_or_missing_is_refused() {
    for place in 0..DISK.len() {
        let mut flipped = DISK.to_vec();
        flipped[place] ^= 1;
        for disk in [&flipped, &DISK[..place]] {
            let refusal = unpack(&index(), disk, tempfile::tempdir().unwrap().path()).unwrap_err();
            assert!(refusal.to_string().contains("not the one that was measured"), "{refusal}");
        }
    }
}
