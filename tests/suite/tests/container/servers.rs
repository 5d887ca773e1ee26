//! Debian's PostgreSQL and RabbitMQ, and a Mix release, each under its image's own entry script.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use donjon_test_needs::needs;
use donjon_tests::{
    Machine, Outcome, Platform, Process, container_image, eventually, free_port, kill, platform,
};

use crate::shop::ask;

#[needs(linux, root, containers, postgres)]
#[test]
fn postgres_loses_no_commit_of_pgbench_across_kills() {
    let (owner, port) = (Machine::default(), free_port());
    let client = |program: &str, arguments: &[&str]| {
        let mut command = Command::new(program);
        command.args(["-h", "127.0.0.1", "-U", "postgres", "-p", &port.to_string()]);
        command.args(arguments).env("PGPASSWORD", "secret").env("PGDATABASE", "postgres");
        command
    };
    let query = |sql| Outcome::of(&mut client("psql", &["-Atc", sql]), b"").ok();
    owner.line(&format!("start container --name pg --allow-listen {port}")).ok();
    let image = container_image("postgres.tar");
    owner
        .line(&format!("deploy pg --env POSTGRES_PASSWORD=secret --env PGPORT={port} {image}"))
        .ok();
    Outcome::of(&mut client("pgbench", &["-iq"]), b"").ok();

    let mut committed = 0;
    // The host sees no process inside a VM, so there it kills the whole VM twice.
    let is_new = |pid: &serde_json::Value, victim: u32| pid.is_u64() && *pid != victim;
    for victim in [Machine::workload_pid, Machine::pid] {
        let mut pgbench = client("pgbench", &["-n", "-c", "4", "-T", "600", "-P", "1"]);
        let mut pgbench = Process::piped(pgbench.stderr(Stdio::piped()));
        let mut progress = BufReader::new(pgbench.0.stderr.take().unwrap()).lines();
        assert!(progress.next().unwrap().unwrap().starts_with("progress"));
        let victim = victim(&owner, "pg");
        kill(victim);
        let report = std::io::read_to_string(pgbench.0.stdout.take().unwrap()).unwrap();
        let count = report
            .lines()
            .find_map(|it| it.strip_prefix("number of transactions actually processed: "));
        committed += count.expect(&report).parse::<u64>().unwrap();
        eventually("it is healthy again", || {
            let entry = owner.ps_entry("pg");
            (entry["state"] == "running"
                && owner.line("status pg --json").stdout.contains(r#""healthy""#)
                && (platform() == Platform::Vm || is_new(&entry["workload_pid"], victim))
                && is_new(&entry["pid"], victim))
            .then_some(())
        });
        let stored: u64 = query("select count(*) from pgbench_history").parse().unwrap();
        assert!(committed > 0 && stored >= committed, "{stored} of {committed}");
        committed = stored;
    }
    owner.line(&format!("deploy pg {image}")).ok();
    let balanced = "select (select sum(abalance) from pgbench_accounts) = sum(delta), count(*) from pgbench_history";
    assert_eq!(query(balanced), format!("t|{committed}"));
    assert!(owner.line("logs pg").ok().contains("received fast shutdown request"));
}

#[needs(linux, root, containers)]
#[test]
fn rabbitmq_runs_under_its_own_start_script() {
    let (owner, port) = (Machine::default(), free_port());
    owner.line(&format!("start container --name rabbit --allow-listen {port}")).ok();
    let image = container_image("rabbitmq.tar");
    owner.line(&format!("deploy rabbit --env RABBITMQ_NODE_PORT={port} {image}")).ok();
    eventually("it has started", || owner.line("logs rabbit").ok().find("completed with"));
    let release = owner.line("status rabbit --json").json();
    assert_eq!([&release["release"], &release["version"]], ["rabbitmq", "latest"]);
    let status = owner.line("exec rabbit -- rabbitmqctl status").ok();
    assert!(
        status.contains("rabbit@localhost") && status.contains(&format!("port: {port}")),
        "{status}"
    );
    assert_eq!(
        owner.line("exec rabbit -- stat -c %U /var/lib/rabbitmq/.erlang.cookie").ok(),
        "rabbitmq"
    );
}

fn serve_guestbook(platform: &str) {
    let (owner, port) = (Machine::default(), free_port());
    owner.line(&format!("start container --name book --allow-listen {port} {platform}")).ok();
    let image = container_image("guestbook");
    owner.line(&format!("deploy book --env PORT={port} --env TITLE=Guests {image}")).ok();
    let signed = eventually("it answers", || {
        ask(port, "POST / HTTP/1.0\r\nContent-Length: 3\r\n\r\nAda").ok()
    });
    assert_eq!(signed, "Guests 1.0.0: Ada");
    let whoami = owner.donjon(&["exec", "book", "--", "sh", "-c", "id -un; pwd"]);
    assert_eq!(whoami.ok(), "nobody\n/app");
    if platform.is_empty() {
        let names = owner.donjon(&[
            "exec",
            "book",
            "--",
            "bin/guestbook",
            "rpc",
            "IO.puts(Guestbook.names())",
        ]);
        assert_eq!(names.ok(), "Ada");
    }
}

#[needs(linux, root, containers)]
#[test]
fn a_mix_release_laid_out_as_phoenix_does_serves() {
    serve_guestbook("");
}

#[needs(process, containers, guest, tpm)]
#[test]
fn that_release_serves_in_a_vm_too() {
    serve_guestbook("--platform vm --simulate");
}
