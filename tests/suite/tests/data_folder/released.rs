//! Journals that 0.1.0 wrote and could not read again.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use donjon_core::folder::{FolderChange, JOURNAL};
use donjon_host::launcher::{Quota, SealedFolder};
use donjon_local_files::Home;
use donjon_platforms::LauncherLink;
use donjon_protocol::control::MAX_CONTROL_MESSAGE;
use donjon_protocol::encoding::{frame, read_frame};
use donjon_protocol::state::StoreKey;
use donjon_session::record::Record;
use donjon_store::{Encoded, Sealed};
use donjon_tests::{eventually, platform};
use serde_json::json;

use crate::rig::App;

/// Gives a stopped enclave this journal, as its owner could.
fn write_journal(app: &App, changes: &[FolderChange]) {
    let name = "app".parse().unwrap();
    let record = Record::require(&Home::at(&app.home()).unwrap(), &name).unwrap();
    let mut sealed_folder =
        eventually("it is free", || SealedFolder::open(&app.sealed(), Quota::unlimited()).ok());
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    let server = std::thread::spawn(move || {
        while let Ok(ask) = read_frame(&theirs, MAX_CONTROL_MESSAGE) {
            theirs.write_all(&frame(&sealed_folder.serve(ask).unwrap())).unwrap();
        }
    });
    let closer = ours.try_clone().unwrap();
    let host = Arc::new(LauncherLink::over(ours.into()));
    let sealed = Sealed::find(&host, &record.packed.unwrap().identity).unwrap().unwrap();
    let store = sealed.open(StoreKey::derive(&app.owner_key(), &name, sealed.salt()).key).unwrap();
    store.append(JOURNAL, Encoded(changes)).unwrap();
    closer.shutdown(std::net::Shutdown::Both).unwrap();
    server.join().unwrap();
}

#[test]
fn a_journal_that_was_damaged_for_good_opens() {
    let app = App::native("ways", "", "");
    app.line("stop app").ok();
    let path = |name: &str| format!("/data/{name}").into();
    let write =
        |name: &str, at, text: &str| FolderChange::Write(path(name), at, Vec::from(text).into());
    let long = format!("{}/", "p".repeat(199)).repeat(20) + &"p".repeat(92);
    let mut changes = vec![
        FolderChange::Directory(path(&long[..3999])),
        write(&long, 0, "far"),
        FolderChange::LooseMode(path(&long), 0o600),
        // It was unlinked by a raw system call.
        write("reused", 0, "a file"),
        FolderChange::Directory(path("reused")),
        write("reused/inner", 0, "a folder"),
        write("made-unseen/inner", 0, "found"),
        write("a", 1 << 62, "x"),
        write("b", 1 << 62, "x"),
        FolderChange::Remove(path("a")),
    ];
    // Gramine has no holes, and never took such a write.
    let has_holes = !platform().is_sgx();
    changes.extend((!has_holes).then(|| FolderChange::Resize(path("b"), 1)));
    write_journal(&app, &changes);

    app.start();
    for _ in 0..2 {
        for (name, text) in
            [(&long[..], "far"), ("reused/inner", "a folder"), ("made-unseen/inner", "found")]
        {
            assert_eq!(app.call("get", json!([name])).json(), text);
        }
        let length = if has_holes { (1u64 << 62) + 1 } else { 1 };
        assert_eq!(app.call("length", json!(["b"])).json(), length);
        app.crash();
    }
}

#[test]
fn what_the_first_release_showed_is_still_shown() {
    let app = App::native("ways", "", "");
    app.line("stop app").ok();
    let path = |name: &str| format!("/data/{name}").into();
    let write =
        |name: &str, at, text: &str| FolderChange::Write(path(name), at, Vec::from(text).into());
    let changes = [
        write("write", 0, "writable"),
        FolderChange::LooseMode(path("write"), 0o444),
        write("db", 0, "old rows"),
        write("log", 0, "old lines"),
        // It passed over these, for it had not seen `t` being made.
        write("t/x", 0, "a draft that is longer"),
        FolderChange::Rename(path("t/x"), path("y")),
        FolderChange::Rename(path("y"), path("db")),
        FolderChange::Rename(path("log"), path("t/log")),
        write("t/z", 0, "found"),
        // And after a restart it went on.
        write("db", 0, "new"),
        write("log", 0, "new"),
    ];
    write_journal(&app, &changes);

    app.start();
    app.call("put", json!(["write", "replaced"])).ok();
    app.call("move", json!(["t/z", "z"])).ok();
    app.call("move", json!(["log", "t/log"])).ok();
    for _ in 0..2 {
        for (name, text) in
            [("write", "replaced"), ("db", "new rows"), ("t/log", "new lines"), ("z", "found")]
        {
            assert_eq!(app.call("get", json!([name])).json(), text);
        }
        app.crash();
    }
}

#[test]
fn a_file_that_a_deployment_had_covered_shows_again() {
    let app = App::native("ways", "", "");
    app.file("settings", "given");
    app.line("deploy app --file settings").ok();
    app.line("stop app").ok();
    write_journal(
        &app,
        &[FolderChange::Write("/data/settings".into(), 0, Vec::from("its own").into())],
    );

    app.start();
    assert_eq!(app.call("get", json!(["settings"])).json(), "its own");
    let log = app.line("logs app").ok();
    assert!(log.contains("a file is left out") && log.contains("settings"), "{log}");
}
