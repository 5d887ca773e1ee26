//! The image, its initrd and its disk, as other people's tools read them.

use std::fs;
use std::process::Command;

use donjon_test_needs::needs;
use donjon_vm_boot::{BootDisk, BootImage, COMMAND_LINE, ImageError, Initrd, InitrdError};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::support::seeded;
use crate::{image_with_init, kernel, made_up, output_of, save, stub, text_of};

fn initrd(files: &[(&str, &str)]) -> Initrd {
    let mut initrd = Initrd::default();
    for (path, contents) in files {
        initrd.add_file(path, contents.as_bytes().into()).unwrap();
    }
    initrd
}

fn small_image(files: &[(&str, &str)]) -> BootImage {
    BootImage::new(&made_up::stub("252.39"), &made_up::kernel(), COMMAND_LINE, &initrd(files))
        .unwrap()
}

/// The hash is fixed here, so that no date, folder or version of a dependency can change the bytes
/// unnoticed.
#[test]
fn the_same_files_give_the_same_disk_on_any_day_and_in_any_order() {
    let mut files = [("init", "1"), ("lib/a", "2"), ("lib-b/c/d", "3")];
    for _ in 0..2 {
        let extents = BootDisk::new(&small_image(&files), b"bundle".into()).into_extents();
        let bytes = extents.map(|(offset, bytes)| [offset.to_le_bytes().into(), bytes].concat());
        let hash = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, &bytes.concat());
        assert_eq!(
            hex::encode(hash),
            "2740fd8babd66bafc315ec7db990984a506bb84bd449fb1693edd7dcf4383034"
        );
        files.reverse();
    }
}

#[test]
fn another_file_or_kernel_changes_what_every_kind_of_evidence_shows() {
    let (files, mut kernel) = ([("identity", "owner 1, shop")], made_up::kernel());
    let original = small_image(&files);
    kernel[0x400] ^= 1;
    for changed in [
        small_image(&[("identity", "owner 2, shop")]),
        small_image(&[("identity", "owner 1, shop"), ("more", "")]),
        BootImage::new(&made_up::stub("252.39"), &kernel, COMMAND_LINE, &initrd(&files)).unwrap(),
    ] {
        assert_ne!(changed.direct_boot().rtmr1(), original.direct_boot().rtmr1());
        assert_ne!(changed.direct_boot().pcrs()[&4], original.direct_boot().pcrs()[&4]);
        assert_ne!(changed.kernel_hashes(), original.kernel_hashes());
    }
}

#[needs(guest)]
#[test]
fn binutils_and_cpio_find_what_was_put_in() {
    let folder = tempfile::tempdir().unwrap();
    let run =
        |script: &str| output_of(Command::new("sh").args(["-ec", script]).current_dir(&folder));
    let files = initrd(&[("a b/é/c", "12345"), ("empty", "")]);
    let image = BootImage::new(&stub(), &kernel(), COMMAND_LINE, &files).unwrap();
    fs::write(folder.path().join("image"), image.as_bytes()).unwrap();
    let section = |name| run(&format!("objcopy -O binary -j {name} image section; cat section"));
    assert!(section(".linux") == kernel());
    assert_eq!(section(".cmdline"), COMMAND_LINE.as_bytes());
    section(".initrd");
    let listing = "mkdir files; cd files; cpio -im < ../section; \
                   find . -type f -printf '%p %m %s %Ts\n' | sort";
    assert_eq!(run(listing), "./a b/é/c 644 5 0\n./empty 644 0 0\n./unpacked 644 3 0\n".as_bytes());
}

#[needs(guest)]
#[test]
fn gdisk_fsck_and_mtools_accept_the_disk() {
    let (folder, image) = (tempfile::tempdir().unwrap(), image_with_init(""));
    let (disk, path) = (|| BootDisk::new(&image, b"bundle".into()), folder.path().join("disk.raw"));
    save(disk(), &path);
    assert_eq!(path.metadata().unwrap().len(), 1 << 30);
    let verdict =
        text_of(Command::new("/usr/sbin/sgdisk").args(["--verify", "--print"]).arg(&path));
    assert!(verdict.contains("No problems found") && verdict.contains("EF00"), "{verdict}");

    let [_, (_, partition), ..] = disk().into_extents();
    fs::write(&path, partition).unwrap();
    output_of(Command::new("/usr/sbin/fsck.fat").arg("-n").arg(&path));
    let program =
        output_of(Command::new("mtype").arg("-i").arg(&path).arg("::EFI/BOOT/BOOTX64.EFI"));
    assert!(program == image.as_bytes());
}

#[test]
fn a_wrong_stub_or_kernel_is_refused_with_the_cause() {
    let (stub, kernel) = (made_up::stub("252"), made_up::kernel());
    let refusal = |stub: &[u8], kernel: &[u8]| {
        BootImage::new(stub, kernel, COMMAND_LINE, &Initrd::default()).err()
    };
    assert_eq!(refusal(&kernel, &kernel), Some(ImageError::NotAStub));
    assert_eq!(refusal(b"", &kernel), Some(ImageError::NotAStub));
    assert_eq!(refusal(&made_up::stub("257.7-1"), &kernel), Some(ImageError::StubVersion(257)));
    assert_eq!(refusal(&made_up::stub("2520"), &kernel), Some(ImageError::StubVersion(2520)));
    assert_eq!(refusal(small_image(&[]).as_bytes(), &kernel), Some(ImageError::StubIsAnImage));
    let old_kernel = [&kernel[..0x500], &[0; 0x100]].concat();
    assert_eq!(refusal(&stub, &old_kernel), Some(ImageError::KernelTooOld));
    assert_eq!(refusal(&stub, &stub), Some(ImageError::NotAKernel));
    assert_eq!(refusal(&stub, &kernel[..kernel.len() - 1]), Some(ImageError::NotAKernel));
}

#[test]
fn a_path_that_the_kernel_would_drop_or_overwrite_is_refused() {
    let mut initrd = initrd(&[("lib/a", "")]);
    let before = initrd.to_bytes();
    for path in ["", "/init", "a//b", "../a", "a/./b", "a/", "a\0b", "TRAILER!!!", &"a".repeat(256)]
    {
        assert_eq!(initrd.add_file(path, Vec::new()), Err(InitrdError::BadPath(path.into())));
    }
    for (path, taken) in
        [("lib", "lib"), ("lib/a", "lib/a"), ("lib/a/b/c", "lib/a"), ("unpacked", "unpacked")]
    {
        assert_eq!(initrd.add_file(path, Vec::new()), Err(InitrdError::Taken(taken.into())));
    }
    assert_eq!(initrd.to_bytes(), before);
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn damaged_headers_are_refused_or_give_an_image_that_holds_the_kernel(
        changes in vec((any::<bool>(), 0..0x180usize, any::<u8>()), 1..4),
    ) {
        let mut files = [made_up::stub("252"), made_up::kernel()];
        for (in_kernel, offset, byte) in changes {
            files[usize::from(in_kernel)][offset] = byte;
        }
        let [stub, kernel] = &files;
        if let Ok(image) = BootImage::new(stub, kernel, COMMAND_LINE, &Initrd::default()) {
            prop_assert!(image.as_bytes().windows(kernel.len()).any(|it| it == kernel));
        }
    }
}
