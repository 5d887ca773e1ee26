//! Other people's programs, which must work as they do on an ordinary disk.

use std::collections::BTreeMap;

use donjon_test_needs::needs;
use donjon_tests::{is_root, platform, tools};
use serde_json::json;

use crate::rig::App;

const LIBRARIES: &str = "-lsqlite3 -llmdb";

#[test]
fn sqlite_keeps_its_commits_in_each_journal_mode() {
    let app = App::native("databases", LIBRARIES, "");
    let modes = ["delete", "truncate", "wal"];
    for round in 1..=2 {
        modes.iter().for_each(|mode| _ = app.call("sqlite_add", json!([mode, 40])).ok());
        app.crash();
        for mode in modes {
            assert_eq!(app.call("sqlite_count", json!([mode])).json(), 40 * round, "{mode}");
        }
    }
}

#[test]
fn lmdb_keeps_its_commits_with_and_without_a_writable_map() {
    let app = App::native("databases", LIBRARIES, "");
    for round in 1..=2 {
        for (name, is_writable) in [("written", 0), ("mapped", 1)] {
            let count = app.call("lmdb_add_and_count", json!([name, is_writable, 8, 40])).json();
            assert_eq!(count, 40 * round, "{name}");
        }
        assert!(app.disk_use() < 32 << 20, "{}", app.disk_use());
        app.crash();
    }
}

#[test]
fn a_map_as_large_as_the_memory_does_not_kill_the_enclave() {
    let app = App::native("databases", LIBRARIES, "--memory 1G");
    let (pid, add) =
        (app.pid("app"), || app.call("lmdb_add_and_count", json!(["map", 1, 1024, 5])));
    if !platform().is_sgx() {
        assert_eq!(add().json(), 5);
        assert_eq!(app.pid("app"), pid);
        app.crash();
        assert_eq!(add().json(), 10);
    } else {
        // Gramine has no holes.
        add().fails(1, "No space left");
        assert!(app.line("logs app").ok().contains("--memory"));
        assert_eq!(app.pid("app"), pid);
    }
}

#[needs(go)]
#[test]
fn a_counter_in_go_outlives_a_stop_and_a_crash() {
    let app = App::of("native", "");
    app.shell(
        "cp $CODE/counter.go $CODE/counter.c $CODE/check.h .; echo 'module counter' > go.mod
         CGO_CFLAGS=-I$INCLUDE go build -buildmode=c-shared -o counter.so",
    )
    .ok();
    app.start();
    app.line("deploy app counter.so").ok();
    let advance = || app.call("advance", json!([])).json();
    assert_eq!([advance(), advance()], [1, 2]);
    app.stop_and_start();
    assert_eq!([advance(), advance()], [3, 4]);
    app.crash();
    assert_eq!(advance(), 5);

    app.shell("rm counter.c; go build -buildmode=pie -o counter").ok();
    let program = with_program(&app.path("counter"));
    assert_eq!(run(&program, "counter; counter"), "1\n2\n");
    program.crash();
    assert_eq!(run(&program, "counter"), "3\n");
}

/// Only `process` starts programs.
fn with_program(path: &str) -> App {
    App::native("shell", "", &format!("--platform process --with {path}"))
}

fn run(app: &App, command: &str) -> String {
    app.call("shell", json!([format!("exec 2>&1; {command}")])).json().as_str().unwrap().into()
}

fn tool(name: &str) -> String {
    tools().join(name).join("bin").join(name).display().to_string()
}

#[needs(fsx)]
#[test]
fn fsx_reads_what_it_has_written() {
    let fsx = tool("fsx");
    let app = with_program(&format!("{fsx} --with sha256sum"));
    let weights = "close_open invalidate truncate fsync fdatasync posix_fallocate punch_hole \
                   sendfile posix_fadvise copy_file_range";
    let weights = weights.split(' ').map(|name| format!("{name} = 2\n"));
    app.file("fsx.toml", format!("flen = 1048576\n[weights]\n{}", String::from_iter(weights)));
    app.line("deploy app --file fsx.toml").ok();
    let output = run(&app, "fsx -f fsx.toml -N 2000 -S 1 -P /tmp file; echo status $?");
    assert!(output.ends_with("status 0\n"), "{output}");
    let sum = || run(&app, "sha256sum file");
    let before = sum();
    assert!(before.ends_with("  file\n"), "{before}");
    app.crash();
    assert_eq!(sum(), before);
}

/// The cases that pass on an ordinary disk and not inside, by the reason.
const EXPECTED_FAILURES: [(&str, &[&str]); 1] = [(
    "the C library knows no LINK_MAX for FUSE, so the case is skipped",
    &["link::link_count_max"],
)];

/// Each case's name, and `ok`, `skipped` or `FAILED`.
fn verdicts(output: &str) -> BTreeMap<&str, &str> {
    let cases = output.lines().filter_map(|line| line.split_once(' '));
    let cases = cases.filter(|(name, _)| name.contains("::") && !name.starts_with('\t'));
    cases.map(|(name, verdict)| (name, verdict.trim())).collect()
}

#[needs(pjdfstest)]
#[test]
fn pjdfstest_passes_as_for_one_user_on_an_ordinary_disk() {
    let pjdfstest = tool("pjdfstest");
    let app = with_program(&format!("{pjdfstest} --with which --with sleep"));
    // It wants two accounts, which only root could use.
    let settings = |account: &str| {
        format!(
            "[features]\nposix_fallocate = {{}}\nrename_ctime = {{}}\nutime_now = {{}}\nutimensat = {{}}\n\
             [settings]\nnaptime = 0.02\nallow_remount = false\nexpected_failures = []\n\
             [dummy_auth]\nentries = [[{account:?}, {account:?}], [{account:?}, {account:?}]]\n"
        )
    };
    app.file("inside.toml", settings("donjon"));
    app.file("outside.toml", settings("root"));
    app.line("deploy app --file inside.toml").ok();
    let as_user = if is_root() { "setpriv --reuid 65534 --regid 65534 --clear-groups" } else { "" };
    let script = format!(
        "cp {pjdfstest} .; chmod 711 .; mkdir -m 777 plain; \
         {as_user} ./pjdfstest -c outside.toml -p $PWD/plain || true"
    );
    let (outside, inside) = std::thread::scope(|scope| {
        let outside = scope.spawn(|| app.shell(&script).ok());
        let inside = run(&app, "pjdfstest -c inside.toml -p /data");
        (outside.join().unwrap(), inside)
    });
    let found = verdicts(&inside);
    let passed: Vec<_> = verdicts(&outside).into_iter().filter(|(_, it)| *it == "ok").collect();
    assert!(passed.len() > 100, "{outside}");
    let failed = passed.iter().map(|(name, _)| *name).filter(|it| found.get(it) != Some(&"ok"));
    let mut expected: Vec<_> = EXPECTED_FAILURES.iter().flat_map(|it| it.1).copied().collect();
    expected.sort();
    assert_eq!(Vec::from_iter(failed), expected, "{inside}");
}
