//! Debian's ejabberd, with its example configuration.

use donjon_test_needs::needs;
use donjon_tests::{Networks, eventually};
use serde_json::json;

use crate::host::{Host, VISITOR_IP, run};

fn server() -> Host {
    let host = Host::with("ejabberd");
    host.start(&["--runtime", &host.tarball, "--allow-listen", "5222,3478/udp"]);
    host.deploy(&[]);
    host.await_application("ejabberd");
    host
}

/// Gives the messages that the user received.
#[track_caller]
fn log_in(host: &Host, arguments: &[&str]) -> String {
    run(host.visitor("xmpp_client.py", &[&[Networks::HOST_IP], arguments].concat())).ok()
}

fn leave_for_joe(host: &Host, text: &str) {
    log_in(host, &["ada", "joe", text]);
    eventually("the message is stored", || {
        let stored = host.call("mod_offline:count_offline_messages", json!(["joe", "localhost"]));
        (stored == 1).then_some(())
    });
}

#[needs(linux, root, releases, servers)]
#[test]
fn users_and_offline_messages_outlive_a_stop_and_a_kill() {
    let host = server();
    for user in ["ada", "joe"] {
        let registered = host.call("ejabberd_auth:try_register", json!([user, "localhost", user]));
        assert_eq!(registered, "ok");
    }
    leave_for_joe(&host, "before the stop");
    host.stop_and_start();
    host.await_application("ejabberd");
    assert_eq!(log_in(&host, &["joe"]), "before the stop");

    leave_for_joe(&host, "before the kill");
    // Mnesia keeps its log in the BEAM's memory for up to two seconds, outside an enclave too.
    assert_eq!(host.call("mnesia:sync_log", json!([])), "ok");
    host.kill_beam();
    host.await_application("ejabberd");
    assert_eq!(log_in(&host, &["joe"]), "before the kill");
}

#[needs(process, root, releases, servers)]
#[test]
fn stun_over_udp_tells_a_visitor_its_own_address() {
    let host = server();
    let answer = eventually("the server answers", || {
        let asked = run(host.visitor("stun_client.py", &[Networks::HOST_IP]));
        (asked.status == 0).then_some(asked.stdout)
    });
    let (own, seen) = answer.trim().split_once('\n').unwrap();
    assert!(own.starts_with(VISITOR_IP), "{own}");
    assert_eq!(seen, own);
}
