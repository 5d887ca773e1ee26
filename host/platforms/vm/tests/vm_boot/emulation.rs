//! Boots the image under QEMU, OVMF and swtpm, in software emulation, and asks the guest's TPM.

use std::collections::BTreeMap;
use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::Command;

use donjon_test_needs::needs;
use donjon_vm_boot::{BootEvents, COMMAND_LINE, Initrd};

use crate::{OVMF, image_with_init};

/// Writes lines of `NAME VALUE` to the host, since the guest has no console.
const INIT: &str = r#"#!/bin/busybox sh
/bin/busybox --install /bin
mkdir -p /dev /proc /sys
mount -t devtmpfs none /dev; mount -t proc none /proc; mount -t sysfs none /sys
until port=$(ls /dev/vport*); do sleep 0.1; done
{
    cd /sys/class/tpm/tpm0/pcr-sha384
    for pcr in *; do echo "$pcr $(tr A-F a-f < $pcr)"; done
    echo "command-line $(cat /proc/cmdline)"
    echo "end-mark $(cat /unpacked)"
    echo "clock $(cat /sys/devices/system/clocksource/*/current_clocksource)"
    echo "processors $(nproc)"
    echo "acpi-devices $(ls /sys/bus/acpi/devices | wc -l)"
    echo "host-table $(dmesg | grep -c 'ACPI: SSDT.*HOST')"
    echo "error-store $(dmesg | grep -c 'pstore: Registered erst')"
    echo "lockdown $(mount -t securityfs none /sys/kernel/security; cat /sys/kernel/security/lockdown)"
} > $port
reboot -f
"#;

/// ACPI bytecode that writes `!` to the port 0xe9 as its table is loaded.
const HOST_BYTECODE: &[u8] =
    b"\x5b\x80HOST\x01\x0a\xe9\x01\x5b\x81\x0bHOST\x01BYTE\x08\x70\x0a!BYTE";

/// Two tables with programs of the host's: an SSDT with that code, and an ERST, by which the kernel
/// would hand over the log of a panic.
const HOST_TABLES: &str = "-acpitable sig=SSDT,oem_id=HOST,data=bytecode -debugcon file:port \
    -object memory-backend-ram,id=errors,size=64K -device acpi-erst,memdev=errors";

/// What the guest says, by name. QEMU runs in `folder`.
fn boot(folder: &Path, arguments: &[&str]) -> BTreeMap<String, String> {
    fs::write(folder.join("bytecode"), HOST_BYTECODE).unwrap();
    // It listens before either program starts, so QEMU need not wait for the TPM.
    let socket = OwnedFd::from(UnixListener::bind(folder.join("tpm.sock")).unwrap());
    let mut tpm = Command::new("swtpm");
    tpm.args(["socket", "--tpm2", "--tpmstate", "dir=.", "--ctrl", "type=unixio,fd=0"]);
    let mut tpm = tpm.current_dir(folder).stdin(socket).spawn().unwrap();

    let machine = "-machine q35 -accel tcg -cpu max -smp 2 -m 512 -nodefaults -display none \
        -no-reboot -chardev socket,id=tpm,path=tpm.sock -tpmdev emulator,id=tpm,chardev=tpm \
        -device tpm-tis,tpmdev=tpm -device virtio-serial-pci -chardev file,id=report,path=report \
        -device virtserialport,chardev=report";
    let mut qemu = Command::new("timeout");
    qemu.args(["600", "qemu-system-x86_64", "-bios", OVMF])
        .args(machine.split(' '))
        .args(HOST_TABLES.split(' '))
        .args(arguments);
    let ran = qemu.current_dir(folder).output();
    tpm.kill().unwrap();
    tpm.wait().unwrap();
    let ran = ran.unwrap();
    assert!(ran.status.success(), "{}: {}", ran.status, String::from_utf8_lossy(&ran.stderr));

    let report = fs::read_to_string(folder.join("report")).unwrap();
    let pairs = report.lines().map(|line| line.split_once(' ').unwrap());
    pairs.map(|(name, value)| (name.into(), value.into())).collect()
}

/// The numbers of the registers that are not as predicted.
fn unexpected(report: &BTreeMap<String, String>, events: &BootEvents) -> Vec<u8> {
    let mut pcrs = events.pcrs();
    pcrs.retain(|number, value| report[&number.to_string()] != hex::encode(value));
    pcrs.into_keys().collect()
}

#[needs(guest, tpm)]
#[test]
fn a_direct_boot_gives_the_predicted_pcrs_and_runs_none_of_the_hosts_bytecode() {
    let (folder, image) = (tempfile::tempdir().unwrap(), image_with_init(INIT));
    fs::write(folder.path().join("image"), image.as_bytes()).unwrap();
    let report = boot(folder.path(), &["-kernel", "image"]);
    assert_eq!(unexpected(&report, image.direct_boot()), [0; 0]);
    assert_eq!(report["command-line"], COMMAND_LINE);
    assert_eq!((&*report["processors"], &*report["acpi-devices"]), ("2", "0"));
    assert_eq!((&*report["host-table"], &*report["error-store"]), ("1", "0"));
    assert_eq!(fs::read(folder.path().join("port")).unwrap(), b"");
    assert_eq!(report["end-mark"], Initrd::END_MARK.1);
    assert!(report["clock"].starts_with("tsc"), "{report:?}");
    assert!(report["lockdown"].contains("[confidentiality]"), "{report:?}");
}

#[needs(guest, tpm)]
#[test]
fn a_host_that_replaces_the_command_line_to_run_its_bytecode_shows_in_the_pcrs() {
    let (folder, image) = (tempfile::tempdir().unwrap(), image_with_init(INIT));
    fs::write(folder.path().join("image"), image.as_bytes()).unwrap();
    let report = boot(folder.path(), &["-kernel", "image", "-append", "quiet"]);
    assert_ne!(report["acpi-devices"], "0");
    assert_eq!(fs::read(folder.path().join("port")).unwrap(), b"!");
    assert_eq!(report["error-store"], "1");
    assert_eq!(unexpected(&report, image.direct_boot()), [9, 12]);
}
