//! Debian's RabbitMQ, as `examples/rabbitmq` wraps it.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use donjon_test_needs::needs;
use donjon_tests::{Networks, Platform, Process, eventually, platform};
use serde_json::json;

use crate::host::{Host, run};

const CLIENT: &str = "amqp_client.py";
const DEFAULT_MEMORY: u64 = 1 << 30;

fn broker() -> Host {
    let host = Host::with("rabbitmq");
    host.start(&["--allow-listen", "5672"]);
    host.deploy(&[]);
    if platform() == Platform::Vm {
        host.call("rabbit_auth_backend_internal:add_user", json!(["ada", "ada", "test"]));
        let permissions = json!(["ada", "/", ".*", ".*", ".*", "test"]);
        host.call("rabbit_auth_backend_internal:set_permissions", permissions);
        run(host.client(CLIENT, &["publish", "127.0.0.1", "0", "0"])).fails(1, "ACCESS_REFUSED");
    }
    await_broker(&host);
    host
}

/// In a VM no visitor appears as the loopback, so not even the host's own may be `guest`.
fn login() -> &'static str {
    if platform() == Platform::Vm { "ada@127.0.0.1" } else { "127.0.0.1" }
}

fn await_broker(host: &Host) {
    eventually("the broker serves", || {
        (run(host.client(CLIENT, &["publish", login(), "0", "0"])).status == 0).then_some(())
    });
}

fn numbers(text: &str) -> BTreeSet<u32> {
    text.lines().map(|line| line.parse().unwrap()).collect()
}

#[track_caller]
fn assert_queues_hold(host: &Host, confirmed: &BTreeSet<u32>) {
    await_broker(host);
    for queue in ["classic", "quorum"] {
        let held = numbers(&run(host.client(CLIENT, &["consume", login(), queue])).ok());
        let lost: Vec<_> = confirmed.difference(&held).collect();
        assert!(lost.is_empty(), "the {queue} queue lost {lost:?}");
    }
}

#[needs(linux, root, releases, servers)]
#[test]
fn confirmed_messages_outlive_a_stop_and_a_kill() {
    let host = broker();
    let confirmed = numbers(&run(host.client(CLIENT, &["publish", login(), "0", "100"])).ok());
    assert_eq!(confirmed.len(), 100);
    host.stop_and_start();
    assert_queues_hold(&host, &confirmed);

    // The publisher is still at work when the broker dies.
    let mut publisher = host.client(CLIENT, &["publish", login(), "1000", "1000000"]);
    let mut publisher = Process::piped(publisher.stderr(Stdio::null()));
    let lines = BufReader::new(publisher.0.stdout.take().unwrap()).lines();
    let mut confirmations = lines.map(|line| line.unwrap().parse::<u32>().unwrap());
    let mut confirmed: BTreeSet<_> = confirmations.by_ref().take(300).collect();
    assert_eq!(confirmed.len(), 300);
    host.kill_beam();
    confirmed.extend(confirmations);
    assert_queues_hold(&host, &confirmed);
}

#[needs(linux, root, releases, servers)]
#[test]
fn the_broker_knows_its_disk_its_memory_and_its_visitors() {
    let host = broker();
    let memory = host.call("vm_memory_monitor:get_total_memory", json!([]));
    assert!((1..=DEFAULT_MEMORY).contains(&memory.as_u64().unwrap()), "{memory}");

    // By default, `guest` may log in only from the broker's own machine.
    run(host.visitor(CLIENT, &["publish", Networks::HOST_IP, "0", "0"])).fails(1, "ACCESS_REFUSED");

    assert_eq!(host.call("rabbit_alarm:get_alarms", json!([])), json!([]));
    let free = host.call("rabbit_disk_monitor:get_disk_free", json!([]));
    let free = free.as_u64().unwrap_or_else(|| panic!("the free space is {free}"));
    host.call("rabbit_disk_monitor:set_disk_free_limit", json!([2 * free]));
    eventually("the disk alarm is raised", || {
        host.call("rabbit_alarm:get_alarms", json!([])).to_string().contains("disk").then_some(())
    });
}
