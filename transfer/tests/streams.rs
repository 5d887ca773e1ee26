//! Streams that are whole, cut, or made by a hostile sender.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use donjon_transfer::{receive, send};

fn stream_of(source: &Path) -> Vec<u8> {
    let mut stream = Vec::new();
    send(source, &mut stream, |_| {}).unwrap();
    stream
}

fn names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names =
        Vec::from_iter(entries.map(|it| it.unwrap().file_name().into_string().unwrap()));
    names.sort();
    names
}

#[test]
fn a_folder_arrives_with_its_modes_and_links_and_is_merged() {
    let [from, to] = [0; 2].map(|_| tempfile::tempdir().unwrap());
    let long = "n".repeat(200);
    fs::create_dir_all(from.path().join("sub/empty")).unwrap();
    fs::write(from.path().join("sub").join(&long), "new").unwrap();
    fs::write(from.path().join("run"), "#!/bin/sh").unwrap();
    fs::set_permissions(from.path().join("run"), fs::Permissions::from_mode(0o4750)).unwrap();
    symlink("/etc/passwd", from.path().join("link")).unwrap();
    let copy = to.path().join("copy");
    fs::create_dir_all(copy.join("sub")).unwrap();
    fs::write(copy.join("sub").join(&long), "old").unwrap();
    fs::write(copy.join("sub/own"), "own").unwrap();

    fs::create_dir_all(copy.join(".donjon-cp-1-1/item")).unwrap();
    let mut size = 0;
    receive(&stream_of(from.path())[..], to.path(), "copy".as_ref(), |it| size = it).unwrap();
    assert_eq!(size, 12);
    assert_eq!(names(&copy), ["link", "run", "sub"]);
    assert_eq!(names(&copy.join("sub")), ["empty", &long, "own"]);
    assert_eq!(fs::read(copy.join("sub").join(&long)).unwrap(), b"new");
    assert_eq!(copy.join("run").metadata().unwrap().permissions().mode() & 0o7777, 0o750);
    assert_eq!(copy.join("link").read_link().unwrap(), Path::new("/etc/passwd"));
}

#[test]
fn a_stream_that_is_cut_anywhere_changes_nothing() {
    let [from, to] = [0; 2].map(|_| tempfile::tempdir().unwrap());
    ["a", "b"].iter().for_each(|name| fs::write(from.path().join(name), [1; 600]).unwrap());
    fs::write(to.path().join("a"), "old").unwrap();
    let stream = stream_of(from.path());
    for length in (0..stream.len()).step_by(8).chain([stream.len() - 1]) {
        receive(&stream[..length], to.path(), ".".as_ref(), drop).unwrap_err();
        assert_eq!(names(to.path()), ["a"], "{length}");
        assert_eq!(fs::read(to.path().join("a")).unwrap(), b"old");
    }
}

#[test]
fn a_hostile_sender_writes_nothing_outside_the_target() {
    use tar::EntryType::{Directory, Link, Regular, Symlink};
    let top = tempfile::tempdir().unwrap();
    let (outside, target) = (top.path().join("outside"), top.path().join("target"));
    [&outside, &target].iter().for_each(|it| fs::create_dir(it).unwrap());
    fs::write(outside.join("secret"), "kept").unwrap();
    let (folder, secret) = (outside.to_str().unwrap(), &format!("{}/secret", outside.display()));
    let attacks: [&[(&str, tar::EntryType, &str)]; 8] = [
        // A link in place of a file, and then the file again.
        &[("item", Symlink, secret)],
        &[("item", Regular, "")],
        &[("item/../../../outside/secret", Regular, "")],
        &[(secret, Regular, "")],
        &[("item", Symlink, folder), ("item/secret", Regular, "")],
        &[("item", Directory, ""), ("item/hard", Link, secret), ("item/hard", Regular, "")],
        // A link from one copy, and a file through it from the next.
        &[("item", Directory, ""), ("item/way", Symlink, folder)],
        &[("item", Directory, ""), ("item/way", Directory, ""), ("item/way/secret", Regular, "")],
    ];
    for entries in attacks {
        let mut archive = tar::Builder::new(vec![0; 8]);
        for (name, kind, link) in entries {
            let mut header = tar::Header::new_gnu();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.as_old_mut().linkname[..link.len()].copy_from_slice(link.as_bytes());
            header.set_entry_type(*kind);
            header.set_mode(0o755);
            header.set_size(0);
            header.set_cksum();
            archive.append(&header, std::io::empty()).unwrap();
        }
        let stream = [archive.into_inner().unwrap(), b"end of the copy".into()].concat();
        let _ = receive(&stream[..], &target.join("file"), "copy".as_ref(), drop);
        let _ = receive(&stream[..], &target, "folder".as_ref(), drop);
        let _ = fs::remove_file(target.join("folder"));
        assert_eq!(names(&outside), ["secret"], "{entries:?}");
        assert_eq!(fs::read(secret).unwrap(), b"kept", "{entries:?}");
    }
    assert!(target.join("folder/way").is_symlink());
}
