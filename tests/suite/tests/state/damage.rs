//! State that is damaged, foreign or old is refused by name, and never replaced by an empty store.

use std::fs;

use donjon_protocol::state::Mark;
use donjon_test_needs::needs;
use serde_json::json;

use crate::app::App;
use crate::snapshot::Snapshot;

const OLDER: &str = "the sealed state is an older copy";

#[track_caller]
fn assert_refused_and_untouched(app: &App, state: &Snapshot, message: &str) {
    state.put_into(&app.sealed());
    app.start(&[]).fails(3, message);
    app.read_note().fails(3, message);
    app.order("unlock", &[]).fails(3, message);
    app.stop();
    assert!(app.snapshot() == *state, "the files were changed after: {message}");
}

/// Stops the enclave, and gives its state with the note `old`, and then with `new`.
fn backup_and_newest(app: &App) -> (Snapshot, Snapshot) {
    app.write_note("old");
    app.stop();
    let backup = app.snapshot();
    app.start(&[]).ok();
    app.write_note("new");
    app.stop();
    (backup, app.snapshot())
}

#[test]
fn each_flipped_or_missing_file_is_named() {
    let app = App::with_probe(&[]);
    app.write_note("kept");
    app.call("probe:print", json!(["a line"])).ok();
    app.stop();
    let whole = app.snapshot();
    assert!(whole.0.len() >= 5, "a root, and the workload, data, log and audit journals");

    for file in whole.0.keys() {
        let flipped = whole.edited(file, |bytes| bytes[100] ^= 1);
        assert_refused_and_untouched(&app, &flipped, &format!("`{file}` is damaged"));
        let mut lacking = whole.clone();
        lacking.0.remove(file);
        assert_refused_and_untouched(&app, &lacking, &format!("`{file}` is missing"));
    }
    whole.put_into(&app.sealed());
    app.start(&[]).ok();
    assert_eq!(app.read_note().json(), "kept");
}

#[test]
fn a_missing_folder_and_the_state_of_others_are_refused() {
    let app = App::default();
    app.start(&[]).ok();
    app.stop();
    let predecessor = app.snapshot();
    app.order("rm", &[]).ok();
    app.donjon(&["start", "beam", "--name", "staging"]).ok();
    app.donjon(&["stop", "staging"]).ok();
    let sibling = Snapshot::of(&app.home().join("enclaves/staging/sealed"));
    let stranger = App::default();
    stranger.start(&[]).ok();
    stranger.stop();
    app.start(&[]).ok();
    app.deploy_probe();
    app.write_note("kept");
    app.stop();
    let own = app.snapshot();

    fs::remove_dir_all(app.sealed()).unwrap();
    app.start(&[]).fails(3, "the sealed state is missing");
    app.wait_for_state("empty");
    app.stop();
    assert_refused_and_untouched(&app, &Snapshot::default(), "the sealed state is missing");
    assert_refused_and_untouched(&app, &sibling, "another enclave, `staging`");
    let theirs = format!("another enclave, `app` of {}", stranger.whoami());
    assert_refused_and_untouched(&app, &stranger.snapshot(), &theirs);
    // This one has the same measurement, so it runs until its owner looks.
    predecessor.put_into(&app.sealed());
    app.start(&[]).fails(3, "another enclave of this name");
    app.stop();

    own.put_into(&app.sealed());
    app.start(&[]).ok();
    assert_eq!(app.read_note().json(), "kept");
}

#[test]
fn an_older_copy_is_refused_until_it_is_restored_on_purpose() {
    let app = App::with_probe(&[]);
    let (backup, newest) = backup_and_newest(&app);
    backup.put_into(&app.sealed());
    app.start(&[]).fails(3, OLDER).fails(3, "donjon unlock app --restore");
    app.read_note().fails(3, OLDER);
    app.order("deploy", &["--env", "A=b"]).fails(3, OLDER);
    app.order("unlock", &[]).fails(3, OLDER);
    app.stop();

    newest.put_into(&app.sealed());
    app.start(&[]).ok();
    assert_eq!(app.read_note().json(), "new");
    app.order("audit", &[]).ok();
    app.stop();

    backup.put_into(&app.sealed());
    app.start(&[]).fails(3, OLDER);
    app.order("unlock", &["--restore"]).ok();
    assert_eq!(app.read_note().json(), "old");
    app.order("audit", &[]).ok();
    app.kill();
    assert_eq!(app.read_note().json(), "old");
}

#[test]
fn an_older_copy_is_refused_after_its_counts_have_caught_up() {
    let app = App::with_probe(&[]);
    let (backup, _) = backup_and_newest(&app);
    let mark_file = app.home().join("enclaves/app/mark");
    let mark = || donjon_local_files::load::<Mark>(&mark_file).unwrap().unwrap();
    let remembered = mark();

    // An owner who has forgotten the mark stands in for whatever keeps the old copy busy.
    fs::remove_file(&mark_file).unwrap();
    backup.put_into(&app.sealed());
    app.start(&[]).fails(3, "this one is new");
    app.order("unlock", &["--restore"]).ok();
    let has_caught_up = |now: Mark| {
        let ahead = |(journal, count)| now.records.get(journal) >= Some(count);
        now.version > remembered.version && remembered.records.iter().all(ahead)
    };
    let caught_up = (0..100).any(|_| {
        app.write_note("forked");
        app.grant("anyone", &["logs:*"]);
        has_caught_up(mark())
    });
    assert!(caught_up, "{:?} is behind {remembered:?}", mark());

    donjon_local_files::save(&mark_file, &remembered).unwrap();
    app.read_note().fails(3, OLDER);
    app.kill();
    app.read_note().fails(3, OLDER);
}

#[needs(simulation)]
#[test]
fn a_changed_sealing_key_leads_to_unlock() {
    let app = App::with_probe(&[]);
    app.write_note("kept");
    app.stop();
    let before = app.snapshot();
    fs::remove_file(app.home().join("host.key")).unwrap();

    app.start(&[]).fails(1, "sealing key has changed").fails(1, "donjon unlock app");
    app.order("deploy", &["--env", "A=b"]).fails(1, "donjon unlock app");
    assert_eq!(app.ps_entry("app")["state"], "locked");
    assert!(app.snapshot() == before);
    app.order("unlock", &[]).ok();
    assert_eq!(app.read_note().json(), "kept");
    app.kill();
    assert_eq!(app.read_note().json(), "kept");
}

#[test]
fn unlock_owner_waits_at_each_boot_and_never_runs_an_older_copy() {
    let app = App::with_probe(&["--unlock", "owner"]);
    let caller = app.caller("reader", &["call:probe:read"]);
    for note in ["first", "second"] {
        app.write_note(note);
        app.kill();
        app.wait_for_state("locked");
        app.read_note().fails(1, "waits for its owner");
        caller.read_note().fails(3, "locked");
        app.order("unlock", &[]).ok();
        assert_eq!(caller.read_note().json(), note);
    }

    let (backup, _) = backup_and_newest(&app);
    backup.put_into(&app.sealed());
    app.start(&[]).fails(3, OLDER);
    app.order("unlock", &[]).fails(3, OLDER);
    assert_eq!(app.ps_entry("app")["state"], "locked");
    caller.read_note().fails(3, "locked");
    assert!(app.snapshot() == backup);
    app.order("unlock", &["--restore"]).ok();
    assert_eq!(caller.read_note().json(), "old");
}
