//! What the core, init and init's children can see and do.

use std::fs;
use std::io::Write;
use std::net::TcpListener;
use std::os::fd::AsFd;

use donjon_protocol::control::{Ask, Reply};
use donjon_protocol::identity::Limits;
use donjon_test_needs::needs;
use donjon_tests::{Machine, Outcome, free_port};
use libc::*;

use crate::rig::{Host, Rig, launch_after, pack};

const REFUSED: i64 = -EPERM as i64;

#[test]
fn the_root_has_the_named_parts_of_the_bundle_and_few_folders_to_write() {
    let rig = Rig::default();
    let (child, _) = rig.init.child();
    assert_eq!(child.read("/etc/planted"), "planted");
    for folder in ["/proc", "/dev", "/sys", "/tmp", "/usr/bin"] {
        assert_eq!(child.open(&format!("{folder}/planted"), O_RDONLY), -ENOENT as i64, "{folder}");
    }
    for folder in ["/tmp", "/work", "/dev/shm"] {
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
    let rig = Rig::default();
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
    let rig = Rig::default();
    assert!(matches!(rig.ask(&Ask::Volume), (Reply::Done, Some(_))));
    for ask in [Ask::Sandbox, Ask::Volume] {
        assert!(matches!(rig.ask(&ask), (Reply::Failed { .. }, None)), "{ask:?}");
    }

    let (child, id) = rig.init.child();
    child.call(SYS_prctl, format!("{PR_SET_NAME} chosen"));
    let pid = rig.host_pid(id);
    assert_eq!(fs::read_to_string(format!("/proc/{pid}/comm")).unwrap(), "chosen\n");
    for other in [None, Some(std::process::id())] {
        rig.ask(&Ask::Workload(other));
        assert_eq!(rig.machine.workload_pid("app"), rig.core_pid());
    }
}

#[test]
fn the_core_has_no_processes_or_sockets() {
    let rig = Rig::default();
    assert_eq!(rig.core.call(SYS_fork, ""), REFUSED);
    assert_eq!(rig.core.call(SYS_socket, format!("{AF_INET} {SOCK_STREAM}")), REFUSED);
    assert!(matches!(rig.ask(&Ask::Resolver).0, Reply::Port(None)));
}

#[test]
fn a_child_is_held_by_the_filter() {
    let rig = Rig::default();
    let (child, _) = rig.init.child().0.child();
    let terminal = child.open("/dev/ptmx", O_RDWR);
    let socket = child.call(SYS_socket, format!("{AF_INET} {SOCK_STREAM}"));
    let program = child.open("/core", O_RDONLY);
    assert!(terminal >= 0 && socket >= 0 && program >= 0);
    let listener = SECCOMP_FILTER_FLAG_NEW_LISTENER;
    // Without the filter, each of these would succeed, or fail with another error.
    for (call, arguments) in [
        (SYS_unshare, format!("{CLONE_NEWUSER}")),
        (SYS_clone, format!("{}", CLONE_NEWUSER | CLONE_FS)),
        (SYS_setns, "-1".into()),
        (SYS_mount, "none /missing tmpfs".into()),
        (SYS_chroot, "/missing".into()),
        (SYS_ptrace, format!("{PTRACE_PEEKDATA} 99999")),
        (SYS_process_vm_readv, "1".into()),
        (SYS_pidfd_getfd, "-1".into()),
        (SYS_io_uring_setup, "0".into()),
        (SYS_bpf, "9999".into()),
        (SYS_keyctl, "9999".into()),
        (SYS_userfaultfd, "1".into()),
        (SYS_perf_event_open, "0 0 0 0 -1".into()),
        (SYS_seccomp, format!("{SECCOMP_SET_MODE_FILTER} {listener} 0")),
        (SYS_ioctl, format!("{terminal} {TIOCSETD} @")),
        (SYS_ioctl, format!("{socket} {TIOCSTI} @")),
        (SYS_ioctl, format!("{socket} {} @", TIOCSTI | 1 << 32)),
        (SYS_fcntl, format!("{program} {F_SETLEASE} {F_RDLCK}")),
        (SYS_sendto, format!("{socket} @ 0 {MSG_FASTOPEN}")),
        (SYS_sendmmsg, format!("{socket} @ 0 {MSG_FASTOPEN}")),
        (SYS_socket, format!("{AF_VSOCK} {SOCK_STREAM}")),
        (SYS_socket, format!("{AF_ALG} {SOCK_SEQPACKET}")),
        (SYS_socket, format!("{AF_NETLINK} {SOCK_RAW} {NETLINK_NETFILTER}")),
        (SYS_socket, format!("{AF_INET} {SOCK_STREAM} {IPPROTO_MPTCP}")),
    ] {
        assert_eq!(child.call(call, &arguments), REFUSED, "call {call} with {arguments}");
    }
    for call in [SYS_memfd_create, SYS_clone3, SYS_syncfs] {
        assert_eq!(child.call(call, ""), -ENOSYS as i64, "call {call}");
    }
    for (family, kind) in [(AF_UNIX, SOCK_DGRAM), (AF_INET, SOCK_DGRAM), (AF_NETLINK, SOCK_RAW)] {
        assert!(child.call(SYS_socket, format!("{family} {kind}")) >= 0);
    }
}

#[needs(root)]
#[test]
fn the_workload_cannot_read_or_signal_the_core_or_the_keeper() {
    for host in Host::all() {
        let rig = Rig::on(host, Limits::default());
        let (child, id) = rig.init.child();
        assert_eq!(rig.init.call(SYS_kill, format!("{id} 0")), 0);
        for pid in [rig.core_pid(), rig.keeper_pid(), rig.launcher.pid()] {
            assert_eq!(child.open(&format!("/proc/{pid}/mem"), O_RDONLY), -ENOENT as i64);
            for call in [SYS_kill, SYS_pidfd_open] {
                assert_eq!(child.call(call, format!("{pid} 0")), -ESRCH as i64);
            }
        }
        // Of all the processes that it could signal, none is left but itself and init.
        assert_eq!(child.call(SYS_kill, "-1 0"), -ESRCH as i64);
        let key = rig.machine.home().join("host.key");
        for way in ["", "/..", "/proc/1/root", "/proc/1/cwd/.."] {
            assert_eq!(child.open(&format!("{way}{}", key.display()), O_RDONLY), -ENOENT as i64);
        }
    }
}

#[test]
fn a_clients_socket_cannot_be_aimed_at_the_host_by_the_workload() {
    let (rig, service) = (Rig::default(), TcpListener::bind("127.0.0.1:0").unwrap());
    let (mut client, given) = rig.client();
    let socket = rig.init.obey("take", Some(given.as_fd()));
    client.write_all(b"hello").unwrap();
    assert_eq!(rig.init.call(SYS_read, format!("{socket} @ 5")), 5);

    let port = service.local_addr().unwrap().port().to_be_bytes();
    for family in [AF_UNSPEC, AF_INET] {
        rig.init.fill(&[&(family as u16).to_ne_bytes()[..], &port, &[127, 0, 0, 1]].concat());
        assert_eq!(rig.init.call(SYS_connect, format!("{socket} @ 16")), -EINVAL as i64);
    }
    service.set_nonblocking(true).unwrap();
    assert!(service.accept().is_err());
}

#[test]
fn proc_and_sys_cannot_be_written_and_hide_what_is_the_hosts() {
    let rig = Rig::default();
    // They are only opened, and nothing is written.
    for path in [
        "/proc/sys/kernel/core_pattern",
        "/proc/sys/net/ipv4/ip_forward",
        "/proc/sysrq-trigger",
        "/proc/meminfo",
        "/proc/self/coredump_filter",
        "/proc/self/oom_score_adj",
        "/sys/devices/system/cpu/uevent",
    ] {
        let errno = -rig.init.open(path, O_WRONLY) as i32;
        assert!([EROFS, EACCES, ENOENT].contains(&errno), "{path}");
    }
    let names = "keys kallsyms cmdline kpageflags kpagecount timer_list slabinfo vmallocinfo iomem \
        tty/drivers sys/vm/mmap_rnd_bits ../sys/devices/system/cpu/cpu0/crash_notes";
    for path in names.split(' ').map(|name| format!("/proc/{name}")) {
        assert!(rig.init.call(SYS_chmod, format!("{path} 0400")) < 0, "{path}");
        assert!(rig.init.open(&path, O_RDONLY) < 0, "{path}");
    }
    assert!(rig.init.read("/proc/cpuinfo").contains("processor"));
}

#[test]
fn the_limit_on_dumps_is_one_byte_and_cannot_be_changed() {
    let rig = Rig::default();
    let (child, _) = rig.init.child();
    // A launcher whose own hard limit is 0 cannot raise it.
    let expected = rustix::process::getrlimit(rustix::process::Resource::Core).maximum != Some(0);
    for process in [&rig.core, &rig.init, &child] {
        assert_eq!(process.call(SYS_setrlimit, format!("{RLIMIT_CORE} @")), REFUSED);
        assert_eq!(process.call(SYS_prlimit64, format!("0 {RLIMIT_CORE} @ 0")), REFUSED);
        assert_eq!(process.call(SYS_prlimit64, format!("0 {RLIMIT_CORE} 0 @")), 0);
        assert_eq!(process.buffer()[..16], [u64::from(expected).to_ne_bytes(); 2].concat());
    }
    assert_eq!(child.read("/proc/self/coredump_filter"), "00000000\n");
}

#[needs(root)]
#[test]
fn a_host_that_cannot_build_the_sandbox_is_told_the_fix() {
    let machine = Machine::default();
    pack(&machine, Limits::default());
    for (script, fix) in [
        ("mount -t tmpfs none /dev && mknod /dev/null c 1 3", "modprobe fuse"),
        ("mount --bind /dev/null /proc/uptime", "ProtectKernelTunables"),
    ] {
        let outcome = Outcome::of(&mut launch_after(&machine, free_port(), script), b"");
        assert!(outcome.status == 1 && outcome.stderr.contains(fix), "{outcome:?}");
    }
}
