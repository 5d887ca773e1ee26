//! The boot image and its predicted measurements, against real evidence, QEMU and other tools.

mod emulation;
mod firmware;
mod image;
mod made_up;
mod real_boots;
#[path = "../../../../../protocol/tests/support/mod.rs"]
mod support;

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use donjon_test_needs::guest_files;
use donjon_vm_boot::{BootDisk, BootImage, COMMAND_LINE, Initrd};

const OVMF: &str = "/usr/share/ovmf/OVMF.fd";

fn stub() -> Vec<u8> {
    fs::read(guest_files().join("usr/lib/systemd/boot/efi/linuxx64.efi.stub")).unwrap()
}

fn kernel() -> Vec<u8> {
    let files = fs::read_dir(guest_files().join("boot")).unwrap().map(|it| it.unwrap().path());
    let is_kernel = |it: &PathBuf| it.file_name().unwrap().to_string_lossy().starts_with("vmlinuz");
    fs::read(files.into_iter().find(is_kernel).unwrap()).unwrap()
}

fn image_with_init(init: &str) -> BootImage {
    let mut initrd = Initrd::default();
    initrd
        .add_program("bin/busybox", fs::read(guest_files().join("bin/busybox")).unwrap())
        .unwrap();
    initrd.add_program("init", init.into()).unwrap();
    BootImage::new(&stub(), &kernel(), COMMAND_LINE, &initrd).unwrap()
}

fn save(disk: BootDisk, path: &std::path::Path) {
    let file = fs::File::create(path).unwrap();
    for (offset, bytes) in disk.into_extents() {
        std::os::unix::fs::FileExt::write_all_at(&file, &bytes, offset).unwrap();
    }
}

/// What a command that must succeed prints.
#[track_caller]
fn output_of(command: &mut Command) -> Vec<u8> {
    let output = command.output().unwrap();
    let said = [&output.stdout[..], &output.stderr].concat();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&said));
    output.stdout
}

#[track_caller]
fn text_of(command: &mut Command) -> String {
    String::from_utf8(output_of(command)).unwrap()
}
