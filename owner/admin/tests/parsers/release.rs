use std::io::Write;
use std::path::Path;

use donjon_admin::workload::ReleaseArchive;
use flate2::Compression;
use flate2::write::GzEncoder;
use proptest::prelude::*;
use tar::EntryType;

use crate::support::{damage, seeded};

const FILES: [(&str, &str); 4] = [
    ("releases/start_erl.data", "13.1.5 1.0\n"),
    (
        "releases/1.0/shop.rel",
        r#"{release,{"shop","1.0"},{erts,"13.1.5"},[{kernel,"8.5"},{shop,"1.0",permanent}]}."#,
    ),
    ("lib/shop-1.0/priv/nif.so", "an object"),
    ("erts-13.1.5/bin/beam.smp", "an emulator"),
];

/// Names are written as they are, which the library's own setters would refuse.
fn archive(prefix: &str, extra: Option<(EntryType, &str, &str)>) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    let files = FILES.map(|(name, text)| (EntryType::Regular, format!("{prefix}{name}"), "", text));
    let extra = extra.map(|(kind, name, target)| (kind, name.to_owned(), target, ""));
    for (kind, name, target, text) in files.into_iter().chain(extra) {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
        header.set_entry_type(kind);
        header.set_size(text.len() as u64);
        header.set_cksum();
        archive.append(&header, text.as_bytes()).unwrap();
    }
    archive.into_inner().unwrap()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
    gzip.write_all(bytes).unwrap();
    gzip.finish().unwrap()
}

/// What is learnt of a tarball, or why it is refused.
fn scan(tarball: &[u8]) -> Result<String, String> {
    let name = format!("release-{}-{:?}.tar.gz", std::process::id(), std::thread::current().id());
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    std::fs::write(&path, tarball).unwrap();
    let scanned = ReleaseArchive::scan(&path, 1 << 20);
    std::fs::remove_file(path).unwrap();
    let release = scanned.map_err(|error| error.to_string())?;
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let objects = release.objects.iter().map(|(name, bytes)| format!("{name}: {}", text(bytes)));
    let emulator = release.emulator.iter().map(|bytes| text(bytes));
    let facts = [release.erts].into_iter().chain(release.borrowed).chain(emulator).chain(objects);
    Ok(facts.collect::<Vec<_>>().join(", "))
}

const FACTS: &str = "13.1.5, kernel-8.5, an emulator, lib/shop-1.0/priv/nif.so: an object";

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn a_release_is_found_in_whatever_folder(prefix in "(\\./)?([a-z]{1,5}/){0,2}") {
        prop_assert_eq!(scan(&gzip(&archive(&prefix, None))), Ok(FACTS.into()));
    }

    /// Some bytes of a gzip file, such as its date, mean nothing.
    #[test]
    fn a_damaged_tarball_is_refused_or_reads_the_same(damage in damage()) {
        match scan(&damage.to(&gzip(&archive("", None)))) {
            Ok(facts) => prop_assert_eq!(facts, FACTS),
            Err(error) => prop_assert!(error.contains(".tar.gz"), "{error}"),
        }
    }

    #[test]
    fn damage_before_compression_gives_a_harmless_message(damage in damage()) {
        if let Err(error) = scan(&gzip(&damage.to(&archive("", None)))) {
            prop_assert!(!error.contains(char::is_control), "{error:?}");
        }
    }

    #[test]
    fn a_link_may_climb_as_far_as_the_top(depth in 0..4usize, climbs in 0..6usize) {
        let (name, target) = ("a/".repeat(depth) + "link", "../".repeat(climbs) + "releases");
        let scanned = scan(&gzip(&archive("", Some((EntryType::Symlink, &name, &target)))));
        prop_assert_eq!(scanned.is_ok(), climbs <= depth);
    }
}

#[test]
fn a_name_or_link_that_leads_out_is_refused() {
    for entry in [
        (EntryType::Regular, "../file", ""),
        (EntryType::Regular, "/file", ""),
        (EntryType::Symlink, "link", "/file"),
        (EntryType::Link, "lib/link", "../file"),
    ] {
        let error = scan(&gzip(&archive("", Some(entry)))).unwrap_err();
        assert!(error.contains("leads out"), "{error}");
    }
}
