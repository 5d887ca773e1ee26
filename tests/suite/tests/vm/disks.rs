//! The state disk of a VM that has no launcher, in the hands of its host.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::Command;

use donjon_guest::disk::StateDisk;
use donjon_protocol::control::{Ask, Reply};
use donjon_protocol::crypto::Nonce;
use donjon_test_needs::needs;
use donjon_tests::{CoordinatorHost, Machine, Outcome, checkout, eventually};

use crate::cloud::Cloud;
use crate::{SIMULATED, sign};

struct Rig {
    cloud: Cloud,
    owner: Machine,
}

impl Rig {
    fn packed() -> Self {
        let (owner, cloud) = (Machine::default(), Cloud::default());
        let disk = cloud.path("boot");
        owner.line(&format!("pack keys --name store {SIMULATED} --disk-image {disk}")).ok();
        Self { cloud, owner }
    }

    /// It is switched off. The file `older` lacks the key `second`, and `newest` is as `state`.
    fn with_two_keys() -> Self {
        let mut rig = Self::packed();
        rig.cloud.boot_from("boot");
        rig.cloud.connect(&rig.owner, "store", &rig.cloud.trust(&rig.owner, "store")).ok();
        rig.owner.line("key gen first --type p256 --in store").ok();
        rig.copy("state", "older");
        rig.owner.line("key gen second --type p256 --in store").ok();
        rig.owner.line("backup store --out backup").ok();
        rig.cloud.switch_off();
        rig.copy("state", "newest");
        rig
    }

    fn copy(&self, from: &str, to: &str) {
        Outcome::of(Command::new("cp").args([from, to]).current_dir(self.cloud.path("")), b"").ok();
    }

    fn device(&self) -> File {
        File::options().read(true).write(true).open(self.cloud.path("state")).unwrap()
    }

    fn reboot_and_connect(&mut self) -> Outcome {
        self.cloud.boot_from("boot");
        self.cloud.connect(&self.owner, "store", "")
    }
}

#[needs(linux, guest, tpm)]
#[test]
fn an_older_disk_is_refused_and_a_backup_mends_that() {
    let mut rig = Rig::with_two_keys();
    rig.copy("older", "state");
    rig.reboot_and_connect().fails(3, "older copy");
    rig.owner.line("key list --in store").fails(1, "is locked");
    rig.owner.line("restore store backup --force").ok();
    sign(&rig.owner, "store", "second");
}

#[needs(linux, guest, tpm)]
#[test]
fn the_disk_that_a_release_has_kept_still_opens() {
    let releases = fs::read_dir(checkout().join("tests/formats")).unwrap();
    let releases = releases.map(|it| it.unwrap().path());
    let kept: Vec<_> = releases.filter(|it| it.join("state-disk.tar").exists()).collect();
    assert!(!kept.is_empty());
    for kept in kept {
        let (owner, mut cloud) = (Machine::default(), Cloud::default());
        let (mut copy, mut unpack) = (Command::new("cp"), Command::new("tar"));
        copy.args(["-rT", "--no-preserve=mode"]).arg(&kept).arg(owner.path(""));
        unpack.args(["-xf", &owner.path("state-disk.tar"), "-C", &cloud.path("")]);
        [copy, unpack].iter_mut().for_each(|it| drop(Outcome::of(it, b"").ok()));

        owner.line(&format!("upgrade disk --disk-image {}", cloud.path("boot"))).ok();
        cloud.boot_from("boot");
        cloud.connect(&owner, "disk", &cloud.trust(&owner, "disk")).ok();
        let public = fs::read_to_string(kept.join("web.pub")).unwrap();
        assert_eq!(owner.line("key pub web --in disk").ok(), public.trim());
        sign(&owner, "disk", "web");
    }
}

#[needs(vm, guest, tpm)]
#[test]
fn a_flipped_or_swapped_disk_is_refused_and_the_genuine_one_still_opens() {
    let mut rig = Rig::with_two_keys();
    let read = Ask::Read { file: "root".into(), offset: 0, length: u32::MAX };
    let Ok(Reply::Bytes(root)) = StateDisk::open(rig.device()).unwrap().serve(read) else {
        panic!("there is no root")
    };
    let disk = fs::read(rig.cloud.path("state")).unwrap();
    let place = disk.chunks(512).position(|it| it.starts_with(&root[..128])).unwrap() * 512;
    let middle = root.len() / 2;
    rig.device().write_all_at(&[!root[middle]], (place + middle) as u64).unwrap();
    rig.reboot_and_connect().fails(3, "damaged");
    rig.cloud.switch_off();

    rig.owner.line("start keys --name other --platform process").ok();
    rig.owner.line("stop other").ok();
    let mut swapped = StateDisk::open(rig.device()).unwrap();
    let sealed = rig.owner.home().join("enclaves/other/sealed");
    for name in donjon_local_files::names_in(&sealed).unwrap().iter().filter(|it| !it.contains('.'))
    {
        swapped.stage(name, &fs::read(sealed.join(name)).unwrap()).unwrap();
    }
    swapped.adopt_staged(Nonce::random()).unwrap();
    rig.reboot_and_connect().fails(3, "other");
    rig.cloud.switch_off();

    // One of the two copies of the disk's table may be lost.
    rig.copy("newest", "state");
    rig.device().write_all_at(&[0; 4096], 0).unwrap();
    rig.reboot_and_connect().ok();
    sign(&rig.owner, "store", "second");
}

#[needs(linux, guest, tpm)]
#[test]
fn a_boot_that_fails_says_why_and_leaves_a_foreign_disk_alone() {
    let mut rig = Rig::packed();
    rig.device().write_all_at(b"somebody's file system", 1024).unwrap();
    let before = fs::read(rig.cloud.path("state")).unwrap();
    let words = "the VM cannot boot: the VM has no disk for its state; attach a second, blank disk";
    rig.reboot_and_connect().fails(1, words);
    eventually("the serial port says it", || {
        rig.cloud.serial_output().contains(words).then_some(())
    });
    assert!(fs::read(rig.cloud.path("state")).unwrap() == before);
}

#[needs(vm, guest, tpm)]
#[test]
fn with_a_coordinator_a_reboot_needs_no_owner_and_an_older_disk_stays_locked() {
    let (owner, cloud) = (Machine::default(), Cloud::default());
    let coordinator = CoordinatorHost::of(&[&owner]);
    // The second address is where QEMU's guests find this machine's loopback.
    let name =
        format!("{},{}", coordinator.name(), coordinator.address.replace("127.0.0.1", "10.0.2.2"));
    owner
        .line(&format!(
            "pack keys --name store {SIMULATED} --coordinator {name} --disk-image {}",
            cloud.path("boot")
        ))
        .ok();
    let mut rig = Rig { cloud, owner };
    rig.cloud.boot_from("boot");
    rig.cloud.connect(&rig.owner, "store", &rig.cloud.trust(&rig.owner, "store")).ok();
    rig.copy("state", "older");
    rig.owner.line("key gen web --type p256 --in store").ok();

    rig.cloud.boot_from("boot");
    eventually("it is unlocked", || (coordinator.metric("unlocks_total") == 2).then_some(()));
    sign(&rig.owner, "store", "web");

    rig.cloud.switch_off();
    rig.copy("older", "state");
    rig.reboot_and_connect().fails(3, "that the coordinator has recorded");
}
