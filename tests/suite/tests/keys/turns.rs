//! Commands on one enclave at the same time, commands that are killed, and a full disk.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use donjon_local_files::{Home, Turn};
use donjon_test_needs::needs;
use donjon_tests::{Machine, Outcome, Process, eventually, executable, is_alive, signal};

use crate::store::Store;

fn at_once<const N: usize>(machine: &Machine, lines: [&str; N]) -> [Outcome; N] {
    std::thread::scope(|scope| {
        lines.map(|line| scope.spawn(move || machine.line(line))).map(|it| it.join().unwrap())
    })
}

/// The live processes behind this machine's `start`s.
fn launchers(machine: &Machine) -> usize {
    let home = format!("DONJON_HOME={}\0", machine.home().display());
    let read = |pid, file| fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default();
    let has = |pid, file, text: &str| String::from_utf8_lossy(&read(pid, file)).contains(text);
    let names = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.file_name());
    let pids = names.filter_map(|name| name.to_str()?.parse::<u32>().ok());
    pids.filter(|&it| has(it, "cmdline", "\0reside\0") && has(it, "environ", &home) && is_alive(it))
        .count()
}

#[track_caller]
fn assert_ps_agrees_with_the_launchers(machine: &Machine) {
    let is_up =
        !["stopped", ""].contains(&machine.ps_entry("keys")["state"].as_str().unwrap_or(""));
    eventually("no launcher is left over", || {
        (launchers(machine) == usize::from(is_up)).then_some(())
    });
}

fn labels(machine: &Machine) -> Vec<String> {
    let keys = machine.line("key list --json").json();
    keys.as_array().unwrap().iter().map(|key| key["label"].as_str().unwrap().into()).collect()
}

#[test]
fn first_commands_at_once_all_succeed_in_one_store() {
    for _ in 0..2 {
        let machine = Machine::default();
        let lines =
            ["key gen a --type p256", "key gen b --type p256", "key list", "key gen c --type p256"];
        at_once(&machine, lines).into_iter().for_each(|outcome| _ = outcome.ok());
        assert_eq!(labels(&machine), ["a", "b", "c"]);
        assert_eq!(machine.ps_entry("keys")["state"], "running");
        assert_ps_agrees_with_the_launchers(&machine);
    }
}

#[test]
fn upgrades_starts_stops_and_removals_at_once_leave_a_store_that_opens() {
    let machine = &Store::start().machine;
    machine.line("key gen a --type p256").ok();
    let upgrades = [
        "upgrade keys --memory 600M",
        "upgrade keys --memory 700M",
        "key gen b --type p256",
        "grants keys",
    ];
    at_once(machine, upgrades).into_iter().for_each(|outcome| _ = outcome.ok());
    assert_eq!(labels(machine), ["a", "b"]);

    let lines = ["stop keys", "start keys --name keys", "upgrade keys --memory 800M", "stop keys"];
    at_once(machine, lines).into_iter().for_each(|outcome| _ = outcome.ok());
    assert_ps_agrees_with_the_launchers(machine);
    assert_eq!(labels(machine), ["a", "b"]);

    machine.line("key delete a").ok();
    machine.line("key delete b").ok();
    let lines = ["start keys --name keys", "rm keys", "start keys --name keys"];
    at_once(machine, lines).into_iter().for_each(|outcome| _ = outcome.ok());
    assert_ps_agrees_with_the_launchers(machine);
    machine.line("key gen c --type p256").ok();
    assert_eq!(labels(machine), ["c"]);
}

#[test]
fn two_that_join_a_lone_store_at_once_form_one_cluster() {
    let machine = &Store::start().machine;
    let lines = [
        "start keys --name b --join keys",
        "start keys --name c --join keys",
        "key gen web --type p256",
    ];
    at_once(machine, lines).into_iter().for_each(|outcome| _ = outcome.ok());
    for name in ["keys", "b", "c"] {
        assert_eq!(machine.line(&format!("cluster {name}")).ok().lines().count(), 3);
        machine.session_with(name).key_info("web").unwrap();
    }
}

/// Kills the command as soon as that file of the enclave has come, gone or been replaced.
fn kill_at(machine: &Machine, line: &str, file: &str) {
    let path = machine.home().join("enclaves/keys").join(file);
    let inode = || path.metadata().ok().map(|it| it.ino());
    let before = inode();
    let mut command = machine.command(&Vec::from_iter(line.split(' ')));
    let mut command = Process::spawn(command.stdin(Stdio::null()).stderr(Stdio::null()));
    while inode() == before && command.0.try_wait().unwrap().is_none() {
        std::thread::sleep(Duration::from_micros(100));
    }
}

#[test]
fn a_command_that_is_killed_at_any_step_can_be_repeated() {
    for file in ["", "label", "sealed", "record", "sealed/root", "mark"] {
        let machine = Machine::default();
        kill_at(&machine, "start keys --name keys", file);
        machine.line("start keys --name keys").ok();
        machine.line("key gen web --type p256").ok();
        assert_ps_agrees_with_the_launchers(&machine);
    }

    let machine = &Store::start().machine;
    machine.line("key gen web --type p256").ok();
    for (step, file) in ["record", "label", "socket", "sealed/root", "mark"].iter().enumerate() {
        let upgrade = format!("upgrade keys --memory {}M", 600 + step);
        kill_at(machine, &upgrade, file);
        machine.line(&upgrade).ok();
        assert_eq!(labels(machine), ["web"]);
        assert_ps_agrees_with_the_launchers(machine);
    }

    machine.line("key delete web").ok();
    for file in ["sealed/root", "mark", "label"] {
        kill_at(machine, "rm keys --force", file);
        machine.line("rm keys --force");
        machine.line("start keys --name keys").ok();
        assert!(labels(machine).is_empty());
    }
}

#[test]
fn a_start_waits_for_the_launcher_that_a_killed_stop_has_left() {
    let machine = &Store::start().machine;
    let frozen = machine.pid("keys");
    signal(frozen, "STOP");
    let stop = Process::spawn(&mut machine.command(&["stop", "keys"]));
    eventually("it is told to stop", || {
        (machine.ps_entry("keys")["state"] == "stopped").then_some(())
    });
    drop(stop);
    std::thread::scope(|scope| {
        let start = scope.spawn(|| machine.line("start keys --name keys"));
        let (home, name) = (Home::at(&machine.home()).unwrap(), "keys".parse().unwrap());
        eventually("it has begun", || {
            (Turn::is_taken(&home, &name) || start.is_finished()).then_some(())
        });
        signal(frozen, "CONT");
        start.join().unwrap().ok();
    });
    assert_ne!(machine.pid("keys"), frozen);
    assert_ps_agrees_with_the_launchers(machine);
}

#[test]
fn reading_and_revoking_wait_for_no_other_command() {
    let store = Store::start();
    let machine = &store.machine;
    store
        .sh("donjon key gen web --type p256; donjon grant keys nginx --allow sign:web --out token")
        .ok();
    let home = Home::at(&machine.home()).unwrap();
    let turn = Turn::take(&home, &"keys".parse().unwrap(), || panic!("no command runs")).unwrap();

    let mut stop = machine.command(&["stop", "keys"]);
    let mut stop = Process::spawn(stop.stderr(fs::File::create(machine.path("said")).unwrap()));
    let said = || fs::read_to_string(machine.path("said")).unwrap();
    eventually("it says that it waits", || said().find("waiting for another command on `keys`"));
    for line in READING.into_iter().chain(["revoke keys nginx", "start keys --name other"]) {
        machine.line(line).ok();
    }
    assert!(stop.0.try_wait().unwrap().is_none());
    drop(turn);
    assert!(stop.0.wait().unwrap().success());
}

/// It holds the cluster's lock, for which the command that has that turn may be waiting.
#[test]
fn a_deploy_by_way_of_another_replica_does_not_wait_for_its_turn() {
    let (store, port) = (Store::start(), donjon_tests::free_port());
    let site = format!(
        "listen = '127.0.0.1:{port}'\n[[site]]\nnames = ['example.org']\nkey = 'web'\n\
         certificate = 'chain.pem'\nbackend = '127.0.0.1:8080'"
    );
    store.machine.file("site.toml", site);
    let ports = format!("--allow-listen {port} --allow-connect 8080");
    store
        .sh(&format!(
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem \
                 -subj /CN=example.org -addext subjectAltName=DNS:example.org -out chain.pem
             donjon start tls --name a {ports}; donjon start tls --name b --join a {ports}
             donjon key import web key.pem --in a; donjon stop a"
        ))
        .ok();
    let home = Home::at(&store.machine.home()).unwrap();
    let _turn = Turn::take(&home, &"b".parse().unwrap(), || panic!("no command runs")).unwrap();
    store.sh("timeout 60 $0 deploy a site.toml").fails(1, "deployed to b");
}

const READING: [&str; 7] = [
    "ps",
    "key list",
    "key pub web",
    "key sign web message --json",
    "grants keys",
    "logs keys",
    "audit keys",
];

#[needs(root)]
#[test]
fn with_the_owners_disk_full_reading_stopping_and_removing_work() {
    let (machine, server) = (Machine::default(), Machine::default());
    let (users, address) =
        (server.path("users"), format!("127.0.0.1:{}", donjon_tests::free_port()));
    server.file("users", machine.whoami());
    let _server = server.daemon(&["serve", "--listen", &address, "--users", &users]);
    let place = format!("--on {address} --trust-simulated {}", server.host_key());
    machine.line(&format!("start keys --name keys {place}")).ok();
    machine.line(&format!("start keys --name spare --join keys {place}")).ok();
    machine.line(&format!("start keys --name lone {place}")).ok();
    machine.line("key gen web --type p256").ok();
    machine.file("message", "text");

    // There is neither a block nor an inode left.
    let script = format!(
        r#"donjon() {{ "$0" "$@"; }}
        mkdir small; mount -t tmpfs -o size=1M,nr_inodes=64 none small
        cp -a home/clusters home/enclaves home/owner.pem small
        export DONJON_HOME=$PWD/small
        ! cat /dev/zero > small/filler
        n=0; while touch small/filler-$((n += 1)); do :; done
        for line in '{}' 'cluster keys' 'stop lone' 'rm lone --force'; do donjon $line; done
        test ! -e small/enclaves/lone"#,
        READING.join("' '")
    );
    let mut shell = Command::new("unshare");
    shell.args(["--mount", "bash", "-ec", &script]).arg(executable()).current_dir(machine.path(""));
    Outcome::of(shell.env_remove("HTTPS_PROXY").env_remove("https_proxy"), b"").ok();
}
