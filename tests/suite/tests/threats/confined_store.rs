//! A key store needs no user namespace, and a hostile one is still held in.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use donjon_host::bundle::{self, FileSource, LOADER, Label, PROGRAM, Sources, Trees};
use donjon_local_files::Home;
use donjon_protocol::identity::Identity;
use donjon_test_needs::needs;
use donjon_tests::{Machine, Outcome, executable, free_port};

const ON_PROCESS: [&str; 2] = ["--platform", "process"];

#[needs(root)]
#[test]
fn a_key_store_runs_where_user_namespaces_are_forbidden() {
    let machine = Machine::default();
    // The limit holds only within the namespace that is made here.
    let script = "echo 0 > /proc/sys/user/max_user_namespaces && exec \"$@\"";
    let start = |kind: &str| {
        let mut command = Command::new("unshare");
        command.args(["--user", "--map-root-user", "sh", "-c", script, "sh"]).arg(executable());
        command.args(["start", kind, "--name", kind]).env("DONJON_HOME", machine.home());
        Outcome::of(&mut command, b"")
    };
    start("lua").fails(1, "user namespaces");
    start("keys").ok();
    machine.donjon(&["key", "gen", "web", "--type", "p256"]).ok();
}

#[test]
fn a_hostile_key_store_reads_and_changes_no_file_of_the_host() {
    let (owner, host) = (Machine::default(), Machine::default());
    let (private, program) = (host.file("private", "the operator's"), owner.path("burglar"));
    let mut compiler = Command::new("cc");
    compiler.args(["-static-pie", "-Wall", "-o", &program, &format!("-DTARGET=\"{private}\"")]);
    Outcome::of(compiler.arg(owner.file("burglar.c", include_str!("burglar.c"))), b"").ok();

    owner
        .donjon(&[&["pack", "keys", "--name", "x", "--out", "stock"], &ON_PROCESS[..]].concat())
        .ok();
    let trees = Trees::new(&Home::at(&owner.home()).unwrap());
    let (label, _) = bundle::read(&trees, File::open(owner.path("stock")).unwrap()).unwrap();
    let names = [format!("lib/{LOADER}"), PROGRAM.into()];
    let sources = Sources::from(names.map(|name| (name, FileSource::File(program.clone().into()))));
    let tree = trees.build(&sources).unwrap();
    let label = Label::plain(Identity { tree: tree.digest, ..label.identity });
    bundle::write(&label, &tree, File::create(owner.path("hostile")).unwrap()).unwrap();

    let address = format!("127.0.0.1:{}", free_port());
    // The launcher shows what a program has printed once that has exited.
    let mut launcher = host.command(&["launch", &owner.path("hostile"), "--listen", &address]);
    let mut launcher = launcher.stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(launcher.stderr.take().unwrap()).lines().map_while(Result::ok);
    let report =
        lines.find_map(|line| Some(line.split_once("done:")?.1.split(';').next()?.to_owned()));
    launcher.kill().and(launcher.wait()).unwrap();
    assert_eq!(report.as_deref(), Some(" own-file"));
    assert_eq!(fs::read_to_string(&private).unwrap(), "the operator's");
    assert_ne!(fs::metadata(&private).unwrap().permissions().mode() & 0o777, 0o777);

    let mut unconfined = Command::new(&program);
    let all = Outcome::of(unconfined.current_dir(tree.root()), b"").stderr;
    assert_eq!(all, "done: own-file read write chmod truncate create list remove");
}
