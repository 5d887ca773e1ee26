//! What an owner computes offline. Nothing here boots.

use std::fs;
use std::process::Command;

use donjon_host::bundle::{self, FileSource, Trees};
use donjon_host::platforms::vm::image::{COMMAND_LINE, KERNEL, LAYOUT, STUB, boot_files};
use donjon_local_files::Home;
use donjon_protocol::crypto::Digest;
use donjon_test_needs::needs;
use donjon_tests::{Machine, Outcome, variables_of};

use crate::SIMULATED;

#[needs(guest, faketime)]
#[test]
fn two_packs_on_different_days_and_in_different_folders_give_the_same_bytes() {
    let (here, there) = (Machine::default(), Machine::default());
    here.whoami();
    there.whoami();
    fs::copy(here.home().join("owner.pem"), there.home().join("owner.pem")).unwrap();
    let line = "pack lua --name app --platform vm --tee tdx --out bundle --disk-image disk";
    let today = here.line(line).ok();

    let pack = there.command(&Vec::from_iter(line.split(' ')));
    let mut later = Command::new("faketime");
    later
        .arg("+400 days")
        .arg(pack.get_program())
        .args(pack.get_args())
        .current_dir(there.path(""));
    later.envs(variables_of(&pack));
    assert_eq!(Outcome::of(later.env("TZ", "Asia/Tokyo"), b"").ok(), today);
    for file in ["bundle", "disk"] {
        Outcome::of(Command::new("cmp").arg(here.path(file)).arg(there.path(file)), b"").ok();
    }
}

#[needs(guest)]
#[test]
fn measure_gives_what_pack_did_and_a_boot_from_a_disk_differs_in_rtmr1_alone() {
    let owner = Machine::default();
    let [direct, from_disk] = ["", "--disk-image disk"].map(|disk| {
        let line =
            format!("pack keys --name app --platform vm --tee tdx --out bundle {disk} --json");
        let (packed, measured) =
            (owner.line(&line).json(), owner.line("measure bundle --json").json());
        for key in ["measurement", "rtmr1", "rtmr2"] {
            assert!(packed[key].is_string() && packed[key] == measured[key], "{key}");
        }
        measured
    });
    assert_ne!(direct["rtmr1"], from_disk["rtmr1"]);
    assert_eq!(direct["rtmr2"], from_disk["rtmr2"]);
}

#[needs(guest)]
#[test]
fn what_could_not_be_measured_or_kept_is_refused() {
    let owner = Machine::default();
    owner.file("app.lua", "return {}");
    for (options, status, words) in [
        ("", 2, "--tee"),
        ("--tee snp", 2, "--firmware"),
        ("--tee snp --firmware /usr/share/ovmf/OVMF.fd", 1, "checks no kernel hashes"),
        ("--tee tdx --firmware app.lua", 1, "not OVMF"),
        ("--tee snp --disk-image disk", 2, "does not measure what boots from a disk"),
        ("--tee tdx --pin app.lua", 2, "its first reboot would lose its state"),
        ("--simulate --tee tdx", 2, "either"),
        ("--simulate --disk-image disk --allow-listen 7000-8000", 2, "takes sessions on port 7400"),
        ("--tee sgx", 2, "--tee"),
        ("--simulate --allow-socket /run/app.sock", 2, "vm cannot reach a UNIX socket"),
    ] {
        let line = format!("pack lua --name app --platform vm --out bundle {options}");
        owner.line(&line).fails(status, words);
        assert!(!fs::exists(owner.path("bundle")).unwrap(), "{options}");
    }
}

#[needs(guest)]
#[test]
fn a_disk_image_replaces_an_earlier_one_and_no_other_file() {
    let owner = Machine::default();
    let pack = |file| owner.line(&format!("pack keys --name app {SIMULATED} --disk-image {file}"));
    assert_eq!(pack("disk").ok(), pack("disk").ok());
    owner.file("state", "donjon state".repeat(100));
    pack("state").fails(2, "other than a boot disk");
    assert_eq!(fs::read_to_string(owner.path("state")).unwrap(), "donjon state".repeat(100));
    pack("same --out same").fails(2, "other than a boot disk");
}

/// The layout is measured, so an owner and a host of different versions must agree on every byte.
#[needs(guest)]
#[test]
fn the_layout_of_a_bundle_is_fixed_and_a_later_one_is_refused() {
    let owner = Machine::default();
    owner.line(&format!("pack keys --name app {SIMULATED} --out bundle")).ok();
    let trees = Trees::new(&Home::at(&owner.home()).unwrap());
    let (label, packed) =
        bundle::read(&trees, fs::File::open(owner.path("bundle")).unwrap()).unwrap();
    let lay_out = |layout: &str| {
        let kept = [STUB, KERNEL].map(|it| (it.into(), FileSource::File(packed.root().join(it))));
        let made = [(LAYOUT, layout), (COMMAND_LINE, ""), ("lib/b", "second"), ("a", "first")];
        let sources = made.map(|(name, text)| (name.into(), FileSource::text(text)));
        boot_files(
            &label.identity,
            &trees.build(&sources.into_iter().chain(kept).collect()).unwrap(),
        )
    };
    let (files, digest) = (lay_out("1").unwrap(), Digest::of(b"firstsecond").0);
    assert_eq!(files.bundle_disk, [&digest[..], b"firstsecond"].concat());
    let index = [b"\x82\x82\x82\x61a\x05\x82\x65lib/b\x06\x58\x20", &digest[..]].concat();
    assert!(files.image.as_bytes().windows(index.len()).any(|it| it == index));
    assert!(lay_out("2").err().unwrap().to_string().contains("a newer Donjon"));
}

#[test]
fn a_machine_without_the_kernel_is_told_its_package() {
    let owner = Machine::default();
    for line in ["doctor".into(), format!("pack keys --name app {SIMULATED} --out bundle")] {
        let mut command = owner.command(&Vec::from_iter(line.split(' ')));
        let Outcome { stdout, stderr, .. } =
            Outcome::of(command.env("DONJON_GUEST_ROOT", owner.path("")), b"");
        assert!((stdout + &stderr).contains("linux-image-6.12-cloud-amd64"), "{line}");
    }
}

#[needs(guest, no_tdx_host)]
#[test]
fn a_request_for_hardware_never_falls_back() {
    let owner = Machine::default();
    owner.line("start keys --name app --platform vm --tee tdx").fails(1, "cannot run TDX");
    assert!(owner.ps_entry("app").is_null());
}
