//! A library that goes wrong takes its call down, and nothing that was sealed.

use std::time::Duration;

use donjon_tests::{Platform, platform};

use crate::{Rig, assert_fails};

#[test]
fn a_crash_fails_the_call_with_its_signal_and_the_state_comes_back() {
    let rig = Rig::probing();
    let (mut client, mut bystander) = (rig.client(), rig.client());
    for (how, why) in [
        ("null", "SIGSEGV"),
        ("stack", "SIGSEGV"),
        ("abort", "SIGABRT"),
        ("free", "SIGABRT"),
        ("divide", "SIGFPE"),
        ("trap", "SIGILL"),
        ("thread", "SIGSEGV"),
        ("exit", "exited with status 4"),
    ] {
        client.call("put", ["last".into(), how.into()]).unwrap();
        client.call("save", ["last".into(), how.into()]).unwrap();
        assert_fails(client.call("crash", [how.into()]), why);
        assert_eq!(client.call("get", ["last".into()]).unwrap(), how.into());
        assert_eq!(client.call("load", ["last".into()]).unwrap(), how.into());
    }
    assert_eq!(bystander.call("add", [1.into(), 2.into()]).unwrap(), 3.into());
    rig.line(r#"call app crash "abort""#).fails(1, "the library crashed with SIGABRT");
    assert!(rig.line("logs app").ok().contains("the library crashed with SIGFPE"));
}

#[test]
fn a_call_that_passes_the_time_limit_is_stopped() {
    let rig = Rig::probing();
    rig.line(r#"call app put "count" 7"#).ok();
    // The limit is long, since the calls that must succeed are held to it too, on a busy machine.
    rig.line("upgrade app --timeout 10s").ok();
    rig.line("call app hang").fails(1, "the time limit of 10s");
    assert_eq!(rig.line(r#"call app get "count""#).ok(), "7");
}

#[test]
fn a_call_that_hangs_keeps_out_neither_its_client_nor_a_fix() {
    let rig = Rig::probing();
    let mut client = rig.options("app").timeout(Duration::from_secs(10)).connect().unwrap();
    assert_fails(client.call("hang", []), "no answer in 10s");
    assert_eq!(client.call("add", [1.into(), 2.into()]).unwrap(), 3.into());
    let before = rig.workload_pid("app");
    rig.line("deploy app probe.so").ok();
    // The host sees no process inside a VM.
    if platform() != Platform::Vm {
        assert_ne!(rig.workload_pid("app"), before);
    }
}

#[test]
fn a_library_that_crashes_as_it_loads_is_not_kept() {
    let rig = Rig::probing();
    rig.file(
        "broken.c",
        "#include <donjon_module.h>\nDONJON_FUNCTION(add) { return 0; }
         __attribute__((constructor)) static void start(void) { __builtin_trap(); }",
    );
    rig.shell("cc $MODULE broken.c -o probe.so").ok();
    rig.line("deploy app probe.so").fails(1, "SIGILL");
    assert_eq!(rig.line("call app add 2 3").ok(), "5");
}
