//! A Mix release with a database, left running on somebody else's server.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use donjon_protocol::crypto::random;
use donjon_test_needs::needs;
use donjon_tests::{Machine, Outcome, eventually, free_port, release, with_loopback};
use serde_json::{Value, json};

use crate::postgres::Postgres;
use crate::server::{Server, User};

const OPERATOR: u32 = 61_402;
const IS_ENCRYPTED: &str = "select usename, ssl from pg_stat_ssl join pg_stat_activity using (pid) \
                            where pid = pg_backend_pid()";

fn call(owner: &User, function: &str, arguments: &[&str]) -> Outcome {
    let mut command = owner.command(&["call", "ledger", &format!("Elixir.Ledger:{function}")]);
    Outcome::of(command.args(arguments.iter().map(|it| json!(it).to_string())), b"")
}

/// Checks the database, and the entries of earlier stages. Then adds one for this stage.
#[track_caller]
fn assert_at_work(owner: &User, stages: &mut Vec<&'static str>, stage: &'static str) {
    assert_eq!(call(owner, "query", &[IS_ENCRYPTED]).json(), json!([["ledger", "t"]]), "{stage}");
    for earlier in &*stages {
        assert_eq!(call(owner, "get", &[earlier]).json(), format!("entry when {earlier}"));
    }
    assert_eq!(call(owner, "get", &[stage]).json(), Value::Null);
    call(owner, "put", &[stage, &format!("entry when {stage}")]).ok();
    stages.push(stage);
}

/// What the release's own port answers, to a client that knows nothing of Donjon.
fn greeting(owner: &User, port: &str) -> Option<String> {
    let mut curl = Command::new("curl");
    curl.args(["-4", "--noproxy", "*", "--max-time", "30", "--cacert", &owner.path("ca.pem")]);
    let outcome = Outcome::of(curl.arg(format!("https://localhost:{port}/")), b"");
    (outcome.status == 0).then(|| outcome.ok())
}

fn files_with(machine: &Machine, bytes: &[u8]) -> String {
    // To grep, a line end would begin another pattern.
    let pattern = bytes.split(|byte| *byte == b'\n').max_by_key(|it| it.len()).unwrap();
    let mut grep = Command::new("grep");
    grep.env("LC_ALL", "C").args(["-rlaF", "-f", "-", &machine.path("")]);
    let found = Outcome::of(&mut grep, pattern);
    // A running enclave replaces files.
    assert!(found.stderr.lines().all(|it| it.ends_with("No such file or directory")), "{found:?}");
    found.stdout
}

fn assert_keeps_no_secret(server: &Server, owner: &User, password: &str) {
    let (pem, seed) = (fs::read(owner.home().join("owner.pem")).unwrap(), owner.owner_key().0);
    owner.file("control", [&seed[..], b"entry when deployed"].concat());
    for secret in [password.as_bytes(), &pem, &seed, b"entry when deployed"] {
        assert_ne!(files_with(owner, secret), "");
        assert_eq!(files_with(&server.machine, secret), "");
    }
}

#[needs(root, releases, newest_otp, postgres)]
#[test]
fn a_release_comes_back_by_itself_and_is_upgraded_with_its_table() {
    let first = release("ledger-newest-erts");
    let second = release("ledger-newest-erts-v2");
    let password = hex::encode(random::<12>());
    let (database, authority) = Postgres::start(&password);
    let (web, sql) = (free_port().to_string(), database.port.to_string());
    let ports = ["--allow-listen", &web, "--allow-connect", &with_loopback(&sql)];
    let offered = format!("--allow-connect=127.0.0.1:{sql}");
    let offered = [&ports[..], &[&offered]].concat();
    let mut server = Server::on(Machine::of_user(OPERATOR, None), &offered);
    let owner = server.user();

    fs::set_permissions(owner.path(""), fs::Permissions::from_mode(0o700)).unwrap();
    fs::copy(first, owner.path("v1.tar.gz")).unwrap();
    fs::copy(second, owner.path("v2.tar.gz")).unwrap();
    let can_read = |uid| {
        let mut test = Command::new("test");
        test.args(["-r", &owner.path("v1.tar.gz")]).uid(uid).gid(uid).status().unwrap().success()
    };
    assert!(can_read(0) && !can_read(OPERATOR));
    owner.make_certificates();
    owner.file("database-ca.pem", authority);
    let deploy = |tarball: &str, password: &str, authority: &str| {
        let variables = format!(
            "PGPASSWORD={password}\nPGUSER=ledger\nPGDATABASE=postgres\nPGPORT={sql}\n\
             PGSSLROOTCERT={authority}\nLEDGER_PORT={web}\n"
        );
        let env_file = owner.file("ledger.env", variables);
        let mut command = owner.command(&["deploy", "ledger", "--env-file", &env_file, tarball]);
        command.args(["--file", authority, "--file", "cert.pem", "--file", "key.pem"]);
        Outcome::of(&mut command, b"").ok();
    };
    let stages = &mut Vec::new();

    owner.start("ledger", &[&["--runtime", "v1.tar.gz"], &ports[..]].concat()).ok();
    deploy("v1.tar.gz", &password, "database-ca.pem");
    assert!(call(&owner, "otp", &[]).json().as_u64().unwrap() >= 28);
    assert_eq!(call(&owner, "version", &[]).json(), "1.0.0");
    assert_at_work(&owner, stages, "deployed");

    let survives_a_kill = |server: &mut Server| {
        server.kill_everything();
        assert_eq!(greeting(&owner, &web), None);
        server.start();
        let greeting = eventually("the release answers again", || greeting(&owner, &web));
        assert_eq!(greeting, "hello from ledger");
        assert_eq!(server.metrics().sum("sessions_total"), 0, "the owner has not been there");
    };
    survives_a_kill(&mut server);
    assert_at_work(&owner, stages, "resumed");

    // Another limit is another measurement, and so another sealing key.
    owner.donjon(&["upgrade", "ledger", "--memory", "768M"]).ok();
    assert_at_work(&owner, stages, "upgraded");
    deploy("v2.tar.gz", &password, "database-ca.pem");
    assert_ne!(call(&owner, "version", &[]).json(), "1.0.0");
    assert_at_work(&owner, stages, "redeployed");
    survives_a_kill(&mut server);
    assert_ne!(call(&owner, "version", &[]).json(), "1.0.0");
    assert_at_work(&owner, stages, "resumed again");
    assert_keeps_no_secret(&server, &owner, &password);

    // The queries above did depend on the password, and on the database's certificate.
    deploy("v2.tar.gz", "wrong", "database-ca.pem");
    call(&owner, "query", &["select 1"]).fails(1, "password authentication failed");
    deploy("v2.tar.gz", &password, "ca.pem");
    call(&owner, "query", &["select 1"]).fails(1, "tls_alert");
}
