//! `donjon run` calls a library's `main`.

use std::io::read_to_string;
use std::net::TcpStream;

use donjon_tests::{Outcome, Platform, eventually, free_port, platform};

use crate::Workshop;

fn workshop() -> Workshop {
    let shop = Workshop::default();
    shop.shell("cc $MODULE $CODE/tool.c -o tool.so").ok();
    shop
}

#[test]
fn main_has_its_arguments_its_streams_and_its_status() {
    let (shop, input) = (workshop(), "abc\n".repeat(100_000));
    let words = ["run", "--env", "UNIT=kg", "--receipt", "receipt", "tool.so", "7", "x"];
    let outcome = Outcome::of(&mut shop.command(&words), input.as_bytes());
    assert!(outcome.stdout == input.to_uppercase() + "bye", "{}", outcome.stderr);
    shop.file("output", outcome.fails(7, "tool.so 3 kg 0").stdout);
    shop.file("input", input);
    shop.line("verify receipt --code tool.so --arg 7 --arg x --input input --output output").ok();

    assert_eq!(shop.line("run tool.so exit").fails(5, "").stdout, "buffered");
    assert_eq!(shop.line("run --env LAST=! tool.so 0").ok(), "bye!");
    shop.line("run tool.so _exit").fails(6, "");
    shop.line("run tool.so abort").fails(134, "SIGABRT");
    shop.shell("cc $MODULE $CODE/probe.c -o probe.so").ok();
    shop.line("run probe.so").fails(1, "has no `main`");
}

#[test]
fn it_listens_only_where_it_may() {
    let (shop, port) = (workshop(), free_port());
    let unpublished = format!("run --timeout 5s tool.so listen {port}");
    if platform() == Platform::Process {
        // It listens on a loopback of its own, where no visitor comes.
        std::thread::scope(|scope| {
            let run = scope.spawn(|| shop.line(&unpublished));
            while !run.is_finished() {
                assert!(TcpStream::connect(("127.0.0.1", port)).is_err());
                std::thread::sleep(std::time::Duration::from_millis(25));
            }
            run.join().unwrap().fails(1, "time limit");
        });
    } else {
        shop.line(&unpublished).fails(9, "");
    }
    std::thread::scope(|scope| {
        scope.spawn(|| shop.line(&format!("run --allow-listen {port} tool.so listen {port}")).ok());
        let peer = eventually("it listens", || TcpStream::connect(("127.0.0.1", port)).ok());
        assert_eq!(read_to_string(peer).unwrap(), "hello");
    });
}
