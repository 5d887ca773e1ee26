//! `donjon run` calls a library's `main`.

use std::io::read_to_string;
use std::net::TcpStream;

use donjon_tests::{Outcome, eventually, free_port, platform};

use crate::Rig;

fn rig_with_tool() -> Rig {
    let rig = Rig::default();
    rig.shell("cc $MODULE $CODE/tool.c -o tool.so").ok();
    rig
}

#[test]
fn main_has_its_arguments_its_streams_and_its_status() {
    let (rig, input) = (rig_with_tool(), "abc\n".repeat(100_000));
    let words = ["run", "--env", "UNIT=kg", "--receipt", "receipt", "tool.so", "7", "x"];
    let outcome = Outcome::of(&mut rig.command(&words), input.as_bytes());
    assert!(outcome.stdout == input.to_uppercase() + "bye", "{}", outcome.stderr);
    rig.file("output", outcome.fails(7, "tool.so 3 kg 0").stdout);
    rig.file("input", input);
    rig.line("verify receipt --code tool.so --arg 7 --arg x --input input --output output").ok();

    assert_eq!(rig.line("run tool.so exit").fails(5, "").stdout, "buffered");
    assert_eq!(rig.line("run --env LAST=! tool.so 0").ok(), "bye!");
    rig.line("run tool.so _exit").fails(6, "");
    rig.line("run tool.so abort").fails(134, "SIGABRT");
    rig.shell("cc $MODULE $CODE/probe.c -o probe.so").ok();
    rig.line("run probe.so").fails(1, "has no `main`");
}

#[test]
fn it_listens_only_where_it_may() {
    let (rig, port) = (rig_with_tool(), free_port());
    let unpublished = format!("run --timeout 5s tool.so listen {port}");
    if !platform().is_sgx() {
        // It listens on a loopback of its own, where no visitor comes.
        std::thread::scope(|scope| {
            let run = scope.spawn(|| rig.line(&unpublished));
            while !run.is_finished() {
                assert!(TcpStream::connect(("127.0.0.1", port)).is_err());
                std::thread::sleep(std::time::Duration::from_millis(25));
            }
            run.join().unwrap().fails(1, "time limit");
        });
    } else {
        rig.line(&unpublished).fails(9, "");
    }
    std::thread::scope(|scope| {
        scope.spawn(|| rig.line(&format!("run --allow-listen {port} tool.so listen {port}")).ok());
        let peer = eventually("it listens", || TcpStream::connect(("127.0.0.1", port)).ok());
        assert_eq!(read_to_string(peer).unwrap(), "hello");
    });
}
