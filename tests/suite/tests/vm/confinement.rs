//! A stranger's bundle may hold any guest, so the host confines QEMU itself.

use std::fs::File;
use std::net::TcpListener;

use donjon_host::bundle::{self, FileSource, Label, Sources, Trees};
use donjon_host::platforms::vm::image::GUEST_ROOT;
use donjon_local_files::Home;
use donjon_protocol::identity::Identity;
use donjon_test_needs::{guest_files, needs};
use donjon_tests::{Machine, free_port};

use crate::SIMULATED;

/// Dials these ports of the host's loopback, which QEMU offers at 100.127.254.2, and then gives up.
fn hostile_init(ports: [u16; 2]) -> String {
    format!(
        "#!/bin/busybox sh
        /bin/busybox --install /bin
        mount -t devtmpfs none /dev
        for module in /modules/*; do insmod $module; done
        ifconfig eth0 100.127.254.15 up
        for port in {} {}; do echo hello | timeout 3 nc 100.127.254.2 $port; done
        printf 'donjon-guest: \\033[2Jgiving up\\n' > /dev/ttyS0
        sleep 1; reboot -f",
        ports[0], ports[1]
    )
}

#[needs(vm, guest, tpm)]
#[test]
fn a_hostile_guest_reaches_only_the_ports_that_were_allowed() {
    let machine = Machine::default();
    let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let ports @ [_, allowed] = listeners.each_ref().map(|it| it.local_addr().unwrap().port());
    machine
        .line(&format!("pack tls --name app {SIMULATED} --allow-connect {allowed} --out genuine"))
        .ok();

    let trees = Trees::new(&Home::at(&machine.home()).unwrap());
    let (label, genuine) =
        bundle::read(&trees, File::open(machine.path("genuine")).unwrap()).unwrap();
    let names = genuine.files().unwrap().into_keys();
    let mut sources: Sources =
        names.map(|name| (name.clone(), FileSource::File(genuine.root().join(name)))).collect();
    sources.insert(format!("{GUEST_ROOT}init"), FileSource::text(hostile_init(ports)));
    sources.insert(
        format!("{GUEST_ROOT}bin/busybox"),
        FileSource::File(guest_files().join("bin/busybox")),
    );
    let tree = trees.build(&sources).unwrap();
    let label = Label { identity: Identity { tree: tree.digest, ..label.identity }, ..label };
    bundle::write(&label, &tree, File::create(machine.path("hostile")).unwrap()).unwrap();

    let launch = format!("launch hostile --listen 127.0.0.1:{}", free_port());
    let ended = machine.line(&launch).fails(1, "giving up");
    assert!(!ended.stderr.contains('\x1b'), "{:?}", ended.stderr);
    let was_reached =
        listeners.map(|it| it.set_nonblocking(true).and_then(|()| it.accept()).is_ok());
    assert_eq!(was_reached, [false, true]);
}
