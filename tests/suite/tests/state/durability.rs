//! What was acknowledged is still there after a kill, a stop or a full disk.

use std::time::Duration;

use donjon_session::{Error, Session};
use donjon_test_needs::needs;
use donjon_tests::{Platform, Random, SmallDisk, kill, platform, rounds};
use serde_json::json;

use crate::app::{App, call};

#[test]
fn code_variables_and_files_resume_and_are_never_in_clear() {
    let app = App::with_probe(&[]);
    let (variables, given) = (app.file("env", "PASSWORD=swordfish\n"), app.file("given", "a gift"));
    app.order("deploy", &["--env", "COLOUR=vermilion", "--env-file", &variables, "--file", &given])
        .ok();
    app.write_note("a private note");
    let check = || {
        assert_eq!(app.call("probe:env", json!(["COLOUR"])).json(), "vermilion");
        assert_eq!(app.call("probe:env", json!(["PASSWORD"])).json(), "swordfish");
        assert_eq!(app.call("probe:read", json!(["given"])).json(), "a gift");
        assert_eq!(app.read_note().json(), "a private note");
    };

    app.kill();
    check();
    app.kill_launcher_of(app.pid("app"));
    app.start(&[]).ok();
    check();
    app.stop();
    app.read_note().fails(1, "is stopped");
    let sealed = app.snapshot();
    assert!(sealed.shows("sealed root"), "the search finds what is in clear");
    for secret in ["vermilion", "swordfish", "a gift", "a private note", "probe"] {
        assert!(!sealed.shows(secret), "{secret}");
    }
    app.start(&[]).ok();
    check();

    app.order("rm", &[]).ok();
    app.start(&[]).ok();
    app.read_note().fails(1, "there is no module probe");
}

/// Writes until that fails, and gives the last number that was acknowledged.
fn record_after(mut last: u64, session: &mut Session) -> (u64, Error) {
    loop {
        match call(session, "probe:record", json!([last + 1])) {
            Ok(_) => last += 1,
            Err(error) => return (last, error),
        }
    }
}

#[test]
fn kills_during_writes_lose_nothing_acknowledged() {
    let (app, mut random) = (App::with_probe(&[]), Random(4));
    let (mut session, mut recorded) = (app.session(), 1);
    call(&mut session, "probe:record", json!([recorded])).unwrap();
    // In microseconds. It is long enough for several writes.
    let latest = if platform() == Platform::Vm { 2_000_000 } else { 20_000 };
    for round in 0..rounds(200, 5) {
        let (pid, moment) = (app.pid("app"), Duration::from_micros(random.below(latest) as u64));
        // A launcher waits ever longer between restarts, so it is not left to live long.
        let launcher_too = round % 4 == 3 || random.below(4) == 0;
        let (acknowledged, ending) = std::thread::scope(|scope| {
            let writer = scope.spawn(|| record_after(recorded, &mut session));
            std::thread::sleep(moment);
            if launcher_too {
                app.kill_launcher_of(pid)
            } else {
                kill(pid)
            }
            writer.join().unwrap()
        });
        // An enclave can outlive its launcher just long enough to report a failed write.
        assert!(launcher_too || ending.is_interruption(), "round {round}: {ending}");
        if launcher_too {
            app.start(&[]).ok();
        }

        session = app.session();
        let found = call(&mut session, "probe:recorded", json!([])).unwrap();
        let [appended, renamed]: [u64; 2] = serde_json::from_value(found).unwrap();
        assert!(
            acknowledged <= appended && appended <= renamed && renamed <= acknowledged + 1,
            "round {round}: {acknowledged} acknowledged, {appended} appended, {renamed} renamed"
        );
        recorded = appended;
    }
    assert!(recorded > 1, "nothing was being written");
}

#[needs(root)]
#[test]
fn a_full_disk_is_reported_loses_nothing_and_is_recovered_from() {
    const SIZE: usize = 50_000;
    let app = App::default();
    let disk = SmallDisk::mount(app.sealed(), "4m");
    let write = |number: usize| app.call("probe:fill", json!([format!("f{number}"), SIZE])).json();
    let write_until_refused = |first: usize| {
        let refusal = (first..100).map(|it| (it, write(it))).find(|(_, result)| *result != true);
        let (refused, error) = refusal.expect("the disk fills");
        assert_eq!(error, "enospc");
        refused
    };
    let check = |count: usize| {
        let mut session = app.session();
        for number in 0..count {
            let size = call(&mut session, "probe:size_of", json!([format!("f{number}")]));
            assert_eq!(size.unwrap(), SIZE, "file {number}");
        }
    };
    app.start(&[]).ok();
    app.deploy_probe();
    (0..4).for_each(|number| assert_eq!(write(number), true));

    disk.fill();
    let refused = write_until_refused(4);
    let grant = ["late", "--allow", "logs:*", "--out", &app.path("token")];
    app.order("grant", &grant).ok();
    // Something small would fit the room that the data folder keeps back.
    let large = app.file("large", vec![1; 2 << 20]);
    app.order("deploy", &["--file", &large]).fails(1, "No space left");
    disk.free();
    assert_eq!(write(refused), true, "the same boot goes on once there is space");

    disk.fill();
    let refused = write_until_refused(refused + 1);
    app.kill();
    check(refused);
    disk.free();
    assert_eq!(write(refused), true);
    app.order("grant", &grant).ok();
    app.kill();
    check(refused + 1);
}
