//! A host boots something other than the owner's image. Each of these guests works, and gives evidence.

use std::fs::{self, File};

use donjon_host::bundle::{self, Tree, Trees};
use donjon_host::platforms::vm::image::{BootFiles, COMMAND_LINE, KERNEL, boot_files};
use donjon_local_files::Home;
use donjon_protocol::crypto::Digest;
use donjon_test_needs::needs;
use donjon_tests::{Machine, Outcome};

use crate::SIMULATED;
use crate::cloud::Cloud;

/// How each entry of the initrd begins.
const CPIO_MARK: &[u8] = b"07070100000001";

struct Rig {
    cloud: Cloud,
    owner: Machine,
    tree: Tree,
    image: Vec<u8>,
    bundle_disk: Vec<u8>,
}

fn pack(owner: &Machine, name: &str) -> String {
    owner.line(&format!("pack keys --name {name} {SIMULATED} --out {name}")).ok();
    owner.path(name)
}

impl Rig {
    fn new() -> Self {
        let owner = Machine::default();
        let bundle = File::open(pack(&owner, "prod")).unwrap();
        let trees = Trees::new(&Home::at(&owner.home()).unwrap());
        let (label, tree) = bundle::read(&trees, bundle).unwrap();
        let BootFiles { image, bundle_disk } = boot_files(&label.identity, &tree).unwrap();
        Self { cloud: Cloud::default(), owner, tree, image: image.as_bytes().into(), bundle_disk }
    }

    fn file(&self, name: &str) -> Vec<u8> {
        fs::read(self.tree.root().join(name)).unwrap()
    }

    fn find(&self, part: &[u8]) -> usize {
        self.image.windows(part.len()).position(|it| it == part).unwrap()
    }

    fn command_line(&self) -> String {
        String::from_utf8(self.file(COMMAND_LINE)).unwrap()
    }

    fn switch_on(&mut self, arguments: &[&str]) {
        fs::write(self.cloud.path("image"), &self.image).unwrap();
        fs::write(self.cloud.path("bundle"), &self.bundle_disk).unwrap();
        let files = ["-kernel", "image", "-drive", "file=bundle,format=raw,if=virtio"];
        self.cloud.boot(&[&files, arguments].concat());
    }

    fn boot(&mut self, arguments: &[&str]) -> Outcome {
        self.switch_on(arguments);
        self.cloud.connect(&self.owner, "prod", &self.cloud.trust(&self.owner, "prod"))
    }

    #[track_caller]
    fn is_refused(&mut self, arguments: &[&str]) {
        self.boot(arguments).fails(3, "measurement");
    }
}

#[needs(linux, guest, tpm)]
#[test]
fn the_genuine_image_is_accepted_but_not_by_another_owner_or_under_another_name() {
    let (mut rig, stranger) = (Rig::new(), Machine::default());
    rig.boot(&[]).ok();
    for (owner, name, words) in [
        (&rig.owner, "test", "its name is prod, not test".into()),
        (&stranger, "prod", format!("its owner is {}", rig.owner.whoami())),
    ] {
        pack(owner, name);
        rig.cloud.connect(owner, name, &rig.cloud.trust(owner, name)).fails(3, &words);
    }
}

#[needs(linux, guest, tpm)]
#[test]
fn a_changed_bundle_is_refused() {
    let mut rig = Rig::new();
    // A program ends in its section headers, which no loader reads.
    let program = rig.file(bundle::PROGRAM);
    let start = rig.bundle_disk.windows(program.len()).position(|it| it == program).unwrap();
    rig.bundle_disk[start + program.len() - 1] ^= 1;
    rig.switch_on(&[]);
    rig.cloud.connect(&rig.owner, "prod", "").fails(1, "is not the one that was measured");

    // With the digest mended, the guest works.
    let place_in_index = rig.find(&rig.bundle_disk[..32]);
    let digest = Digest::of(&rig.bundle_disk[32..]).0;
    rig.bundle_disk[..32].copy_from_slice(&digest);
    rig.image[place_in_index..][..32].copy_from_slice(&digest);
    rig.is_refused(&[]);
}

#[needs(vm, guest, tpm)]
#[test]
fn a_boot_without_the_bundle_says_so() {
    let mut rig = Rig::new();
    rig.bundle_disk[0] ^= 1;
    rig.switch_on(&[]);
    rig.cloud.connect(&rig.owner, "prod", "").fails(1, "no disk that can be read holds the bundle");
}

#[needs(vm, guest, tpm)]
#[test]
fn a_changed_kernel_is_refused() {
    let mut rig = Rig::new();
    // The boot header says where the kernel's version is written out.
    let kernel = rig.file(KERNEL);
    let version = 0x200 + usize::from(u16::from_le_bytes([kernel[0x20e], kernel[0x20f]]));
    let start = rig.find(&kernel);
    rig.image[start + version] ^= 1;
    rig.is_refused(&[]);
}

#[needs(vm, guest, tpm)]
#[test]
fn a_changed_initrd_is_refused() {
    const TIME_OF_FILE: usize = 46;
    let mut rig = Rig::new();
    let start = rig.find(CPIO_MARK);
    rig.image[start + TIME_OF_FILE] = b'1';
    rig.is_refused(&[]);
}

#[needs(vm, guest, tpm)]
#[test]
fn a_command_line_of_the_hosts_is_refused() {
    let mut rig = Rig::new();
    rig.is_refused(&["-append", &format!("{} nokaslr", rig.command_line())]);
}

#[needs(vm, guest, tpm)]
#[test]
fn the_same_kernel_and_initrd_are_refused_from_the_legacy_loader() {
    let mut rig = Rig::new();
    fs::write(rig.cloud.path("initrd"), &rig.image[rig.find(CPIO_MARK)..]).unwrap();
    // Without its "MZ" it is no EFI program, and the firmware starts it unmeasured.
    rig.image = rig.file(KERNEL);
    rig.image[..2].fill(0);
    rig.is_refused(&["-initrd", "initrd", "-append", &rig.command_line()]);
}
