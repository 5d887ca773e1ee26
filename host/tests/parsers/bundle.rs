use std::fs;
use std::os::unix::fs::symlink;

use donjon_host::bundle::{self, FileSource, Label, Tree, Trees};
use donjon_local_files::Home;
use proptest::prelude::*;
use tar::EntryType;
use tempfile::TempDir;

use crate::support::{damage, identity, seeded};

const BLOCK: usize = 512;

/// Each new tree syncs its file system, which costs nothing in memory.
fn cache() -> (TempDir, Trees) {
    let folder = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
    let trees = Trees::new(&Home::at(folder.path()).unwrap());
    (folder, trees)
}

fn packed() -> (Label, Vec<u8>) {
    let (_folder, trees) = cache();
    let names = ["program".to_owned(), format!("lib/{}", "long".repeat(40))];
    let tree =
        trees.build(&names.map(|name| (name, FileSource::Bytes(vec![7; 900].into()))).into());
    let tree = tree.unwrap();
    let (label, mut bytes) = (Label::plain(identity(tree.digest)), Vec::new());
    bundle::write(&label, &tree, &mut bytes).unwrap();
    (label, bytes)
}

fn with_entry(bundle: &[u8], kind: EntryType, name: &str) -> Vec<u8> {
    let mut header = tar::Header::new_gnu();
    header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
    header.set_entry_type(kind);
    header.set_size(0);
    header.set_cksum();
    let (entries, end) = bundle.split_at(bundle.len() - 2 * BLOCK);
    [entries, header.as_bytes(), end].concat()
}

#[test]
fn a_bundle_comes_back() {
    let ((label, bytes), (_folder, trees)) = (packed(), cache());
    let (read, tree) = bundle::read(&trees, &bytes[..]).unwrap();
    assert_eq!((read.digest(), tree.digest), (label.digest(), label.identity.tree));
}

#[test]
fn only_plain_files_under_the_root_are_taken() {
    let ((_, bytes), (folder, trees)) = (packed(), cache());
    let read = |kind, name| bundle::read(&trees, &with_entry(&bytes, kind, name)[..]).map(drop);
    for name in ["file", "root/../file", "root//file", "root/program", "root/program/file"] {
        assert!(read(EntryType::Regular, name).is_err(), "{name}");
    }
    for kind in [EntryType::Symlink, EntryType::Link, EntryType::Fifo, EntryType::Char] {
        assert!(read(kind, "root/file").is_err(), "{kind:?}");
    }
    let cached = || fs::read_dir(folder.path().join("cache/trees")).unwrap().count();
    assert_eq!(cached(), 0);
    read(EntryType::Regular, "root/file").unwrap();
    assert_eq!(cached(), 1);
}

#[test]
fn any_change_beneath_a_source_folder_makes_another_tree() {
    let ((_cache, trees), folder) = (cache(), tempfile::tempdir().unwrap());
    let path = |name: &str| folder.path().join(name);
    let build = || trees.build(&[("top".into(), FileSource::Folder(path("")))].into()).unwrap();
    let read = |name: &str| fs::read_to_string(build().root().join("top").join(name)).ok();
    fs::create_dir(path("deep")).unwrap();
    fs::write(path("deep/file"), "one").unwrap();
    symlink("deep/file", path("link")).unwrap();
    symlink("absent", path("broken")).unwrap();
    assert!(build().files().unwrap().keys().eq(["top/deep/file", "top/link"]));

    fs::write(path("deep/file"), "other").unwrap();
    assert_eq!(read("link").unwrap(), "other");
    fs::write(path("absent"), "new").unwrap();
    assert_eq!(read("broken").unwrap(), "new");
    fs::remove_file(path("absent")).unwrap();
    assert_eq!(read("broken"), None);
}

#[test]
fn any_change_to_a_cached_tree_changes_its_hash() {
    let ((_, bytes), long) = (packed(), format!("lib/{}", "long".repeat(40)));
    for name in ["program", &long, "added", "lib/added"] {
        let (_folder, trees) = cache();
        let (_, tree) = bundle::read(&trees, &bytes[..]).unwrap();
        assert_eq!(Tree::digest_of(&tree.files().unwrap()), tree.digest);
        let _ = fs::remove_file(tree.root().join(name));
        fs::write(tree.root().join(name), "changed").unwrap();
        assert_ne!(Tree::digest_of(&tree.files().unwrap()), tree.digest, "{name}");
    }
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn a_damaged_bundle_is_refused_or_hashed_as_it_is(damage in damage()) {
        let ((label, bytes), (_folder, trees)) = (packed(), cache());
        match bundle::read(&trees, &damage.to(&bytes)[..]) {
            Err(error) => prop_assert!(!error.to_string().contains(char::is_control), "{error:?}"),
            Ok((_, tree)) => {
                let files = tree.files()?;
                prop_assert_eq!(Tree::digest_of(&files), tree.digest);
                let is_intact = |name| fs::read(tree.root().join(name)).unwrap() == [7; 900];
                let is_whole = files.len() == 2 && files.keys().all(is_intact);
                prop_assert!(is_whole || tree.digest != label.identity.tree);
            }
        }
    }
}
