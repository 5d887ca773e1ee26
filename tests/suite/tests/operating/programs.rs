//! `exec`, `cp` and `shell`.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::Command;

use donjon_test_needs::needs;
use donjon_tests::{Machine, Outcome, Process, eventually, release};

use crate::book::{Guestbook, after_boot};

#[needs(linux, releases)]
#[test]
fn a_programs_streams_and_status_pass_through() {
    let book = Guestbook::open("");
    let ran = book.sh("echo $TITLE $PWD; echo bad >&2; exit 42");
    assert_eq!((ran.status, &*ran.stdout, &*ran.stderr), (42, "Guests /data\n", "bad\n"));
    let input = "0123456789\n".repeat(300_000);
    let copied = Outcome::of(&mut book.command(&["exec", "book", "--", "cat"]), input.as_bytes());
    assert!(copied.status == 0 && copied.stdout == input);
    assert_eq!(book.sh("kill -9 $$").status, 137);
    book.exec(&["nothing"]).fails(127, "--with PROGRAM");
    book.exec(&["ls -l"]).fails(127, "leave out the quotes");
    assert_eq!(book.line("exec -it book ls -d book").ok(), "book");
    // What it leaves running does not hold the command up.
    assert_eq!(book.sh("sleep 1000 & echo done").ok(), "done");

    assert_eq!(book.exec(&["bin/guestbook", "rpc", "IO.puts(Guestbook.names)"]).ok(), "Ada");
    assert_eq!(book.exec(&["guestbook", "eval", "IO.puts(File.cwd!)"]).ok(), "/data");
    let audit = book.line("audit book").ok();
    assert!(audit.contains("bin/guestbook") && !audit.contains("Guestbook.names"), "{audit}");
    assert_eq!(book.status()["restarts"], 0);
}

#[needs(linux, releases)]
#[test]
fn a_program_ends_when_its_owner_has_gone() {
    let book = Guestbook::open("");
    let line = "trap '' HUP; echo $$; cat; touch took-it-for-the-end";
    let mut exec = Process::piped(&mut book.command(&["exec", "book", "--", "sh", "-c", line]));
    let pid = BufReader::new(exec.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    exec.0.kill().unwrap();
    eventually("it has ended", || {
        (book.sh(&format!("test -e /proc/{pid}")).status == 1).then_some(())
    });
    assert_eq!(book.exec(&["ls"]).ok(), "book");
}

/// Types each line once the text before it has been shown. The command must then succeed.
fn at_terminal(machine: &Machine, line: &str, dialogue: &[(&str, &str)]) {
    let mut script = Command::new("timeout");
    script.args(["120", "script"]);
    let line = format!("stty rows 33 cols 99; {} {line}", donjon_tests::executable().display());
    script
        .args(["-qec", &line, "/dev/null"])
        .env("DONJON_HOME", machine.home())
        .env("TERM", "xterm");
    let mut script = Process::piped(&mut script);
    let (mut keys, mut screen) = (script.0.stdin.take().unwrap(), script.0.stdout.take().unwrap());
    let mut shown = Vec::new();
    for (awaited, typed) in dialogue {
        while !String::from_utf8_lossy(&shown).contains(awaited) {
            let mut byte = [0];
            assert_eq!(screen.read(&mut byte).unwrap(), 1, "{}", String::from_utf8_lossy(&shown));
            shown.extend(byte);
        }
        keys.write_all(typed.as_bytes()).unwrap();
    }
    screen.read_to_end(&mut shown).unwrap();
    assert!(script.0.wait().unwrap().success(), "{}", String::from_utf8_lossy(&shown));
}

#[needs(linux, releases)]
#[test]
fn at_a_terminal_a_program_has_one_and_leaving_remote_spares_the_node() {
    let book = Guestbook::open("--with stty");
    let sleep = "sh -c 'stty size && exec sleep 1000'\n";
    let dialogue = [("$ ", sleep), ("33 99\r\n", "\x03"), ("\n$ ", "exit 0\n")];
    at_terminal(&book, "exec book -- sh", &dialogue);
    let dialogue =
        [("iex(", "length(Guestbook.names) + 4710\r"), ("4711", "\x03"), ("BREAK", "a\r")];
    at_terminal(&book, "exec book -- bin/guestbook remote", &dialogue);
    assert_eq!((book.page(), &book.status()["restarts"]), ("Guests 1.0.0: Ada".into(), &0.into()));
}

#[needs(linux, releases, newest_otp)]
#[test]
fn the_shell_of_an_elixir_release_is_iex() {
    for name in ["depot-debian-bare", "depot-newest-erts"] {
        let (tarball, machine) = (release(name), Machine::default());
        machine.donjon(&["start", "beam", "--name", "app", "--runtime", &tarball]).ok();
        machine.donjon(&["deploy", "app", "--env", "PORT=4000", &tarball]).ok();
        let typed = |options: &[&str], input: &str| {
            Outcome::of(
                &mut machine.command(&[&["shell", "app"], options].concat()),
                input.as_bytes(),
            )
            .ok()
        };
        let shown = typed(&[], "x = Enum.sum(1..10)\nif x > 1 do\n\"é#{x * 2}\"\nend\n");
        assert!(shown.contains("iex(") && shown.contains("\"é110\""), "{shown}");
        assert!(typed(&["--erlang"], "lists:sum([40, 2]).\n").contains("42"));
        assert_eq!(machine.line("status app --json").json()["restarts"], 0);
    }
}

#[needs(linux)]
#[test]
fn cp_streams_files_that_are_larger_than_the_memory_and_folders() {
    let machine = Machine::default();
    machine.line("start lua --name app --memory 64M").ok();
    let large = Vec::from_iter((0..25_000_000u32).flat_map(u32::to_le_bytes));
    machine.file("large", &large);
    machine.line("cp large app:").ok();
    machine.line("cp app:/data/large back").ok();
    assert!(fs::read(machine.path("back")).unwrap() == large);

    fs::create_dir_all(machine.path("a b/inner")).unwrap();
    machine.file("a b/inner/c:d", "text");
    machine.donjon(&["cp", "a b", "app:/data"]).ok();
    machine.donjon(&["cp", "./a b/inner/c:d", "app:renamed"]).ok();
    machine.donjon(&["cp", "app:a b/.", "out"]).ok();
    machine.line("cp app:renamed out").ok();
    assert_eq!(
        ["out/inner/c:d", "out/renamed"].map(|it| fs::read(machine.path(it)).unwrap()),
        [b"text"; 2]
    );

    machine.line("cp app:missing back").fails(1, "missing: No such file");
    machine.line("cp missing app:").fails(1, "missing: No such file");
    machine.line("cp large app:/lib/x").fails(1, "Read-only");
    machine.line("cp large app:/tmp").fails(1, "No space left");
    machine.line("cp large app:no/such/").fails(1, "No such file");
    machine.line("cp app:large /dev/null").fails(1, "neither a file nor a folder");
    machine.line("cp large back").fails(2, "NAME:PATH");
    machine.line("cp app:large app:other").fails(2, "both are in an enclave");
    machine.line("cp app:large -").fails(2, "for a stream");
    assert!(fs::read(machine.path("back")).unwrap() == large);
    assert!(machine.line("audit app").ok().contains(" cp "));
}

#[needs(linux, releases)]
#[test]
fn a_crash_loop_shows_and_can_be_looked_into_and_mended() {
    let book = Guestbook::open("");
    book.deploy(&["--env", &after_boot("filelib:is_file(poison)andalso(halt(9))")]).ok();
    book.exec(&["touch", "poison"]).ok();
    let crash_and_loop = || {
        book.line("call book erlang:halt 3");
        eventually("it loops", || {
            (book.ps_entry("book")["state"] == "crash-looping").then_some(())
        });
    };
    crash_and_loop();
    let status = book.status();
    assert!(
        status["restarts"].as_u64() >= Some(3) && status["state"] == "crash-looping",
        "{status}"
    );
    assert!(
        book.line("metrics book").ok().contains("donjon_enclave_crash_looping{enclave=\"book\"} 1")
    );

    let shell = Outcome::of(
        &mut book.command(&["shell", "book"]),
        b"sleep 2; cd $RELEASE_ROOT/bin; ls guestbook; cd; rm poison",
    );
    assert_eq!(shell.fails(0, "keeps crashing").ok(), "guestbook");
    assert_eq!(book.page(), "Guests 1.0.0: Ada");
    eventually("it is steady", || (book.ps_entry("book")["state"] == "running").then_some(()));

    book.exec(&["touch", "poison"]).ok();
    crash_and_loop();
    book.deploy(&["--unset", "ERL_FLAGS"]).ok();
    assert_eq!([&book.status()["state"], &book.ps_entry("book")["state"]], ["running"; 2]);
}
