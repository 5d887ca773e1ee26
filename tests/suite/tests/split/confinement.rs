//! What the core, init and init's children can see and do.

use std::fs;

use donjon_protocol::control::{Ask, Reply};
use libc::*;

use crate::rig::Rig;

const REFUSED: i64 = -EPERM as i64;

#[test]
fn the_root_has_the_named_parts_of_the_bundle_and_four_folders_to_write() {
    let rig = Rig::run();
    let (child, _) = rig.init.child();
    assert_eq!(child.read("/etc/planted"), "planted");
    for folder in ["/proc", "/dev", "/sys", "/tmp", "/usr/bin"] {
        assert_eq!(child.open(&format!("{folder}/planted"), O_RDONLY), -ENOENT as i64, "{folder}");
    }
    for folder in ["/data", "/tmp", "/work", "/dev/shm"] {
        assert!(child.open(&format!("{folder}/own"), O_WRONLY | O_CREAT) >= 0, "{folder}");
    }
    for path in ["/own", "/lib/own", "/etc/own", "/dev/own", "/usr/own", "/sys/own"] {
        assert_eq!(child.open(path, O_WRONLY | O_CREAT), -EROFS as i64, "{path}");
    }
    for path in ["/core", "/dev/null", "/dev/tty"] {
        assert_eq!(child.call(SYS_chmod, format!("{path} 0666")), -EROFS as i64, "{path}");
    }
    for path in ["/dev/full", "/dev/ptmx", "/dev/stderr", "/dev/fd/1"] {
        assert!(child.open(path, O_WRONLY) >= 0, "{path}");
    }
    assert!(child.read("/sys/devices/system/cpu/online").starts_with('0'));
    assert_eq!(child.read("/proc/sys/kernel/hostname"), "localhost.localdomain\n");
    assert_eq!((child.call(SYS_getuid, ""), child.call(SYS_getgid, "")), (1000, 1000));
}

#[test]
fn init_is_given_its_identity_and_three_descriptors() {
    let rig = Rig::named();
    assert_eq!(rig.init.read("/proc/1/cmdline"), "/core\0init\0");
    let variables = rig.init.read("/proc/1/environ");
    let names: Vec<_> =
        variables.split_terminator('\0').flat_map(|it| it.split('=').next()).collect();
    assert_eq!(names, ["DONJON_IDENTITY", "LD_LIBRARY_PATH"]);
    let is_open = |it: &i32| rig.init.call(SYS_fcntl, format!("{it} {F_GETFD}")) >= 0;
    assert_eq!((0..64).filter(is_open).collect::<Vec<_>>(), [0, 1, 2]);
    let status = rig.init.read("/proc/1/status");
    for line in ["CapPrm:\t0000000000000000", "NoNewPrivs:\t1"] {
        assert!(status.contains(line), "{status}");
    }
}

#[test]
fn the_core_is_handed_each_descriptor_once_and_names_the_workload() {
    let rig = Rig::named();
    assert!(matches!(rig.ask(&Ask::Volume), (Reply::Done, Some(_))));
    for ask in [Ask::Sandbox, Ask::Volume] {
        assert!(matches!(rig.ask(&ask), (Reply::Failed { .. }, None)), "{ask:?}");
    }
    assert!(matches!(Rig::run().ask(&Ask::Volume), (Reply::Failed { .. }, None)));

    let (child, id) = rig.init.child();
    child.call(SYS_prctl, format!("{PR_SET_NAME} chosen"));
    rig.ask(&Ask::Workload(Some(id)));
    let pid = rig.instance.workload_pid().unwrap();
    assert_eq!(fs::read_to_string(format!("/proc/{pid}/comm")).unwrap(), "chosen\n");
    for other in [None, Some(std::process::id())] {
        rig.ask(&Ask::Workload(other));
        assert_eq!(rig.instance.workload_pid(), None);
    }
}

#[test]
fn the_core_has_no_processes_or_sockets() {
    let rig = Rig::run();
    assert_eq!(rig.core.call(SYS_fork, ""), REFUSED);
    assert_eq!(rig.core.call(SYS_socket, format!("{AF_INET} {SOCK_STREAM}")), REFUSED);
    assert!(matches!(rig.ask(&Ask::Resolver).0, Reply::Port(None)));
}
