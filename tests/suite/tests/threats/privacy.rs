//! The owner and the host as two unprivileged users on two networks: the host learns nothing.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use donjon_protocol::crypto::Nonce;
use donjon_test_needs::needs;
use donjon_tests::{Machine, Networks, Platform, Process, enclaves_of, eventually, platform};

use crate::search;
use donjon_tests::{record, recorded};

const ROOT: u32 = 0;
const OWNER: u32 = 61_701;
const HOST: u32 = 61_702;
const PORT: u16 = 7000;

#[needs(root)]
#[test]
fn a_marker_reaches_no_host_file_no_proc_entry_and_not_the_wire() {
    let (network, marker) = (Networks::default(), format!("Zq{}", Nonce::random()));
    let owner = Machine::of_user(OWNER, Some(&network.owner));
    let (host, observer) = (Machine::of_user(HOST, Some(&network.host)), Machine::default());
    let (address, capture) = (format!("{}:{PORT}", Networks::HOST_IP), observer.path("capture"));
    let _tcpdump = record(&network, &capture);

    owner.donjon(&["pack", "beam", "--name", "confidant", "--out", "bundle"]).ok();
    fs::copy(owner.path("bundle"), host.path("bundle")).unwrap();
    fs::set_permissions(owner.path(""), Permissions::from_mode(0o700)).unwrap();
    let launcher = host.daemon(&["launch", "bundle", "--listen", &address]);
    owner.donjon(&["connect", "confidant", &address, "--trust-simulated", &host.host_key()]).ok();
    owner.file("confidant.erl", include_str!("confidant.erl").replace("MARKER", &marker));
    owner
        .donjon(&["deploy", "confidant", "--env", &format!("SECRET={marker}-env"), "confidant.erl"])
        .ok();
    let told = ["code", "argument", "env"].map(|part| format!("{marker}-{part}"));
    let result =
        owner.donjon(&["call", "confidant", "confidant:tell", &format!("\"{}\"", told[1])]);
    assert_eq!(result.json(), serde_json::json!(told));
    eventually("the output is in the log", || {
        owner.donjon(&["logs", "confidant"]).ok().contains(&told.concat()).then_some(())
    });

    let enclave = || eventually("an enclave runs", || enclaves_of(launcher.pid()).pop());
    check_processes(launcher.pid(), enclave(), host.workload_pid("confidant"), &marker);

    // A crash dump goes to the owner alone, and there is no core file.
    let slogan: Vec<u8> = marker.bytes().collect();
    let halted = owner.donjon(&["call", "confidant", "erlang:halt", &format!("{slogan:?}")]);
    assert_eq!(halted.status, 1, "{halted:#?}");
    eventually("the owner has the crash dump", || {
        owner.donjon(&["logs", "confidant", "--crash"]).stdout.contains(&marker).then_some(())
    });
    owner.donjon(&["call", "confidant", "confidant:tell", "\"again\""]).ok();
    let limits = fs::read_to_string(format!("/proc/{}/limits", enclave())).unwrap();
    let core = limits.lines().find_map(|line| line.strip_prefix("Max core file size")).unwrap();
    let core: Vec<_> = core.split_whitespace().collect();
    assert!(matches!(core[..], ["1", "1", _] | ["0", "0", _]), "{core:?}");
    let aborted = owner.donjon(&["call", "confidant", "erlang:halt", r#"{"$atom":"abort"}"#]);
    assert_eq!(aborted.status, 1, "{aborted:#?}");
    owner.donjon(&["call", "confidant", "confidant:tell", "\"again\""]).ok();

    assert!(
        !donjon_tests::holds(&recorded(&network, &capture, PORT), &marker),
        "it is on the wire"
    );
    assert_eq!(search::in_files(&host.path(""), HOST, &marker), "");
    assert_eq!(launcher.terminate(), Some(0));
    assert_eq!(search::in_files(&host.path(""), HOST, &marker), "");
    let planted = host.file("home/enclaves/confidant/planted", &marker);
    assert!(search::in_files(&host.path(""), HOST, &marker).contains(&planted));
}

fn check_processes(launcher: u32, enclave: u32, workload: u32, marker: &str) {
    let nothing: [&str; 0] = [];
    // An emulator has its guest's memory in the clear, and is open to the user who runs it.
    let open_to_host = if platform() == Platform::Vm { &["mem"][..] } else { &[] };
    assert_eq!(search::in_process(enclave, HOST, marker), open_to_host);
    assert_eq!(search::in_process(launcher, HOST, marker), nothing);
    assert_eq!(search::in_process(launcher, ROOT, marker), nothing);

    assert_eq!(search::in_process(workload, OWNER, marker), nothing, "another user of the host");

    // The search works: only hardware keeps root out, and an ordinary process hides nothing.
    let found = search::in_process(workload, ROOT, marker);
    let has = |found: &[String], entry: &str| found.iter().any(|it| it == entry);
    assert_eq!(has(&found, "mem"), platform() != Platform::Hardware, "{found:?}");
    assert_eq!(has(&found, "root"), platform() == Platform::Process, "{found:?}");
    let held = tempfile::NamedTempFile::new().unwrap();
    fs::write(&held, marker).unwrap();
    held.as_file().set_permissions(Permissions::from_mode(0o644)).unwrap();
    let mut sleep = Command::new("sleep");
    sleep.arg0(marker).arg("600").env("SECRET", marker).stdin(held.reopen().unwrap());
    let ordinary = Process::spawn(sleep.uid(HOST).gid(HOST));
    eventually("the search finds an ordinary process's secrets", || {
        let found = search::in_process(ordinary.0.id(), HOST, marker);
        ["cmdline", "environ", "fd", "mem"].iter().all(|it| has(&found, it)).then_some(())
    });
}
