//! The boot of a simulated VM, beside that of its kernel alone.

use std::fs;

use donjon_test_needs::guest_files;
use donjon_tests::Platform;
use donjon_vm_boot::{BootImage, COMMAND_LINE, Initrd};

use super::Group;
use crate::comparison::{Side, compare};
use crate::figure::{Target, Unit};
use crate::process::{cpu_seconds, cpu_seconds_of_ended_children, run};
use crate::rig::Rig;

pub const GROUP: Group = Group {
    name: "vm",
    title: "Booting a VM",
    about: "QEMU's CPU time in software emulation, which says nothing of hardware. The peer has the \
            same QEMU options, firmware, TPM and kernel, and an init that only reboots. The rest is \
            mostly hashing: the firmware's of init, and init's of the bundle.",
    measure,
};

const EMPTY_INIT: &str = "#include <sys/reboot.h>\nvoid _start(void) { reboot(RB_AUTOBOOT); }";

fn measure(rig: &Rig) {
    if !guest_files().exists() {
        return println!("  not run, since there is no kernel for a guest");
    }
    let rig = &rig.on(Platform::Vm).with_targets();
    rig.table("from power-on to a session");
    rig.start_afresh("keys", "guest", &[]);
    let options =
        fs::read_to_string(format!("/proc/{}/cmdline", rig.machine.pid("guest"))).unwrap();
    rig.remove("guest");
    write_empty_image(rig);

    let ours = Side::one_shot(|_, kind: &&str| {
        rig.start_afresh(kind, "guest", &[]);
        let time = cpu_seconds(rig.machine.pid("guest"));
        rig.remove("guest");
        time
    });
    let peer = Side::one_shot(|_, _| boot_empty_image(rig, &options));
    let kinds = ["keys", "beam"];
    for (kind, times) in kinds.iter().zip(compare(rig.plan(3, 1), &kinds, &ours, &peer)) {
        let what = format!("a `{kind}` enclave");
        rig.record(&what, "an empty init", &times, Unit::Seconds, Target::Ratio(1.3));
    }
}

fn write_empty_image(rig: &Rig) {
    let source = rig.machine.file("init.c", EMPTY_INIT);
    run(rig.program("cc").args(["-static", "-nostartfiles", "-s", "-o", "init", &source]));
    let mut initrd = Initrd::default();
    initrd.add_program("init", fs::read(rig.machine.path("init")).unwrap()).unwrap();
    let boot = guest_files().join("boot");
    let names = donjon_local_files::names_in(&boot).unwrap();
    let kernel = boot.join(names.iter().find(|it| it.starts_with("vmlinuz")).unwrap());
    let stub = guest_files().join("usr/lib/systemd/boot/efi/linuxx64.efi.stub");
    let [stub, kernel] = [stub, kernel].map(|it| fs::read(it).unwrap());
    let image = BootImage::new(&stub, &kernel, COMMAND_LINE, &initrd).unwrap();
    rig.machine.file("boot", image.as_bytes());
    rig.machine.file("bundle", [0; 512]);
}

/// `options` is the command line of an enclave's QEMU, with the paths of its sandbox.
fn boot_empty_image(rig: &Rig, options: &str) -> f64 {
    let tpm = "swtpm_setup --tpm2 --tpmstate . --pcr-banks sha384 --config /dev/null --overwrite
        swtpm socket --tpm2 --tpmstate dir=$PWD --ctrl type=unixio,path=$PWD/tpm --daemon --terminate";
    run(rig.program("sh").args(["-ec", tpm]));
    let changes = [
        ("socket,id=notices,fd=0", "null,id=notices"),
        ("socket,id=monitor,path=/vm/socket", "null,id=monitor"),
        ("/firmware", "/usr/share/ovmf/OVMF.fd"),
        ("/tmp/tpm", "tpm"),
        ("/vm/", ""),
    ];
    let options = changes.iter().fold(options.to_owned(), |it, (old, new)| it.replace(old, new));
    let mut words = options.split_terminator('\0');
    let before = cpu_seconds_of_ended_children();
    run(rig.program(words.next().unwrap()).args(words));
    cpu_seconds_of_ended_children() - before
}
