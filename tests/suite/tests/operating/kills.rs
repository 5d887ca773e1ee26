//! A kill at any moment of a deploy or a rollback leaves the old or the new, whole.

use std::process::Stdio;
use std::time::{Duration, Instant};

use donjon_test_needs::needs;
use donjon_tests::{Process, Random, eventually, kill};

use crate::book::Guestbook;

fn launcher_of(core: u32) -> u32 {
    let status = std::fs::read_to_string(format!("/proc/{core}/status")).unwrap();
    status.lines().find_map(|line| line.strip_prefix("PPid:\t")).unwrap().parse().unwrap()
}

/// The new release goes with capitals, another title and a file; the old one with none of them.
fn kill_in_turn(rounds: usize) {
    let book = Guestbook::open("");
    let (old, new) = ("Guests 1.0.0: Ada", "Friends 2.0.0: ADA");
    let before = "bin/guestbook eval Guestbook.Release.migrate && touch migrated";
    let deploy = ["deploy", "book", "--env", "TITLE=Friends", "--before", before, &book.second];
    let (since, mut random) = (Instant::now(), Random(rounds as u64));
    book.donjon(&deploy).ok();
    let (length, mut is_new) = (since.elapsed().as_millis() as usize, true);
    for round in 0..rounds {
        let core = book.pid("book");
        let change = if is_new { &["rollback", "book", "--with-data"][..] } else { &deploy };
        let mut command =
            Process::spawn(book.command(change).stdin(Stdio::null()).stderr(Stdio::null()));
        // Any moment will do, so this is no wait for anything.
        std::thread::sleep(Duration::from_millis(random.below(length) as u64));
        kill([command.pid(), core, launcher_of(core)][round % 3]);
        let has_succeeded = command.0.wait().unwrap().success();
        eventually("it is up, with nothing under way", || {
            book.line("start beam --name book");
            let status = book.line("status book");
            (status.stdout.contains("uptime") && !status.stdout.contains("under way")).then_some(())
        });
        let found = (book.page(), book.exec(&["ls"]).ok());
        let was_new = std::mem::replace(&mut is_new, found.0 == new);
        assert!(
            found == (new.into(), "book\nmigrated".into()) || found == (old.into(), "book".into()),
            "round {round}: {found:?}"
        );
        assert!(!has_succeeded || is_new != was_new, "round {round}");
    }
}

#[needs(process, releases)]
#[test]
fn a_kill_of_the_command_the_enclave_or_the_launcher_leaves_the_old_or_the_new() {
    kill_in_turn(9);
}

#[needs(process, releases)]
#[test]
#[ignore = "a soak test"]
fn soak_many_kills_leave_the_old_release_or_the_new() {
    kill_in_turn(150);
}
