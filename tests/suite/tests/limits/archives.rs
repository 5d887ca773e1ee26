//! Small archives that would unpack to gigabytes.

use std::fs::File;
use std::process::Command;

use donjon_tests::{Machine, Outcome};
use tar::EntryType;

use crate::run_within;

fn header(kind: EntryType, name: &str, size: u64) -> Vec<u8> {
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(kind);
    header.set_path(name).unwrap();
    header.set_size(size);
    header.set_cksum();
    header.as_bytes().into()
}

fn gzip(machine: &Machine, bytes: &[u8]) -> Vec<u8> {
    Outcome::of(Command::new("gzip").arg("-f").arg(machine.file("member", bytes)), b"").ok();
    std::fs::read(machine.path("member.gz")).unwrap()
}

#[test]
fn a_release_that_is_a_bomb_is_refused_at_its_header() {
    let machine = Machine::default();
    let filling = gzip(&machine, &vec![b'a'; 1 << 20]).repeat(4096);
    let (run, pack) = ("run bomb.tar.gz", "pack beam --name a --runtime bomb.tar.gz --out bundle");
    for (kind, name, line, refusal) in [
        (EntryType::Regular, "lib/data", run, "does not fit the memory limit"),
        (EntryType::Regular, "lib/nif.so", pack, "native code is larger than 2G"),
        (EntryType::GNULongName, "name", run, "header is larger than 256K"),
        (EntryType::GNULongLink, "link", run, "header is larger than 256K"),
        (EntryType::XHeader, "attributes", run, "header is larger than 256K"),
        (EntryType::Directory, "lib", run, "header is larger than 256K"),
    ] {
        let start = gzip(&machine, &header(kind, name, 4 << 30));
        machine.file("bomb.tar.gz", [&start[..], &filling].concat());
        run_within(32, &machine, line).fails(1, refusal);
    }
    let folders = gzip(&machine, &header(EntryType::Directory, "lib", 0).repeat(1000));
    machine.file("bomb.tar.gz", folders.repeat(1000));
    run_within(32, &machine, run).fails(1, "more than 100000 files");
}

/// How a real bundle begins.
fn label(machine: &Machine) -> Vec<u8> {
    machine.donjon(&["pack", "keys", "--name", "keys", "--out", "bundle"]).ok();
    let mut whole = tar::Archive::new(File::open(machine.path("bundle")).unwrap());
    let second = whole.entries().unwrap().nth(1).unwrap().unwrap().raw_header_position() as usize;
    std::fs::read(machine.path("bundle")).unwrap()[..second].into()
}

#[test]
fn a_bundle_is_refused_before_it_fills_the_disk() {
    let machine = Machine::default();
    let bomb = [label(&machine), header(EntryType::Regular, "root/a", 5 << 30)].concat();
    File::options().write(true).open(machine.file("bomb", bomb)).unwrap().set_len(6 << 30).unwrap();
    run_within(32, &machine, "measure bomb").fails(1, "a bundle may take 4G");
}

#[test]
fn a_bundle_of_too_many_files_or_folders_is_refused() {
    let machine = Machine::default();
    let (label, file) = (label(&machine), |path: String| header(EntryType::Regular, &path, 0));
    let many = (0..10_001).flat_map(|number| file(format!("root/{number}/a"))).collect();
    for files in [many, file(format!("root/{}a", "a/".repeat(13)))] {
        machine.file("bomb", [&label[..], &files].concat());
        run_within(32, &machine, "measure bomb").fails(1, "20000 files and folders, 12 deep");
    }
}
