//! The data folder on `process`, where the core serves it as a file system.

use std::time::Duration;

use donjon_test_needs::needs;
use donjon_tests::{Random, SmallDisk};
use serde_json::json;

use crate::app::{App, call};

const PROCESS: [&str; 2] = ["--platform", "process"];

fn shell(app: &App, command: &str) -> String {
    app.call("probe:shell", json!([command])).json().as_str().unwrap().into()
}

#[test]
fn killing_the_workload_loses_no_write_that_has_returned() {
    let (app, mut random, mut written) = (App::with_probe(&PROCESS), Random(5), 0);
    for round in 0..4 {
        let mut session = app.session();
        let mut jot =
            || call(&mut session, "probe:jot", json!([written + 1])).map(|_| written += 1);
        jot().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| while jot().is_ok() {});
            std::thread::sleep(Duration::from_micros(random.below(100_000) as u64));
            app.kill_workload();
        });
        let found = app.call("probe:recorded", json!([])).json();
        let [appended, renamed]: [u64; 2] = serde_json::from_value(found).unwrap();
        assert!(
            written <= appended && appended <= renamed && renamed <= written + 1,
            "round {round}: {written} written, {appended} appended, {renamed} renamed"
        );
        written = appended;
    }
}

#[test]
fn links_modes_and_times_outlive_the_core() {
    let app = App::with_probe(&PROCESS);
    let make = r#"mkdir -m 750 folder && echo words > folder/file && ln folder/file hard &&
        ln -s folder/file soft && echo odd > "$(printf '\377')" &&
        chmod 400 hard && touch -t 200102030405 hard"#;
    assert_eq!(shell(&app, make), "");
    app.write_note("synced");
    app.kill();
    assert_eq!(
        shell(&app, r#"readlink soft; cat soft "$(printf '\377')""#),
        "folder/file\nwords\nodd\n"
    );
    let listing = shell(&app, "ls -ld folder hard");
    let listing = listing.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(listing.starts_with("drwxr-x--- 2 donjon donjon"), "{listing}");
    assert!(listing.ends_with("-r-------- 2 donjon donjon 6 Feb 3 2001 hard"), "{listing}");
    assert_eq!(app.call("probe:write", json!(["hard", "x"])).json(), "eacces");
}

#[needs(root)]
#[test]
fn filling_the_folder_is_an_error_that_df_foretells_and_deleting_mends() {
    let app = App::default();
    let _disk = SmallDisk::mount(app.sealed(), "64m");
    app.start(&PROCESS).ok();
    app.deploy_probe();
    let free = || -> u64 {
        let report = shell(&app, "df -kP /data");
        report.split_whitespace().nth_back(2).unwrap().parse().expect(&report)
    };
    assert!((48 << 10..=52 << 10).contains(&free()));
    let core = app.pid("app");
    assert!(shell(&app, "cat /dev/zero > large").contains("No space left"));
    assert!(free() < 1 << 10);
    assert_eq!(shell(&app, "rm large"), "");
    app.write_note("there is room");
    assert_eq!(app.pid("app"), core);
}

#[needs(gramine)]
#[test]
fn the_folder_moves_between_process_and_sgx_unless_it_has_a_link() {
    let app = App::with_probe(&PROCESS);
    let to_sgx = || app.order("upgrade", &["--platform", "sgx", "--simulate"]);
    app.write_note("by node");
    assert_eq!(shell(&app, "ln -s note link"), "");
    to_sgx().fails(3, "\"/data/link\" is a symbolic link");

    app.order("upgrade", &PROCESS).ok();
    assert_eq!(shell(&app, "cat link; rm link"), "by node");
    to_sgx().ok();
    assert_eq!(app.read_note().json(), "by node");
    app.write_note("by path");
    app.order("upgrade", &PROCESS).ok();
    assert_eq!(app.read_note().json(), "by path");
}
