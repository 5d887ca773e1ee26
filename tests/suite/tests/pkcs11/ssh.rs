//! `ssh -I`, against an sshd of the test's own.

use donjon_tests::free_port;

use crate::store::{Store, guide};

#[test]
fn ssh_logs_in_with_each_key_that_the_server_knows() {
    let store = Store::with(&[("rsa", "rsa2048"), ("p256", "p256"), ("p384", "p384")]);
    let (lines, port) = (guide("ssh-keygen", "web"), free_port());
    let (listing, login) = lines.trim().split_once('\n').unwrap();
    let folder = store.path("");
    store.file(
        "sshd_config",
        format!(
            "ListenAddress 127.0.0.1:{port}\nHostKey {folder}host\nPidFile none\nStrictModes no\n\
             AuthorizedKeysFile {folder}authorized\nAuthenticationMethods publickey\n"
        ),
    );
    store.file(
        "ssh_config",
        format!(
            "HostName 127.0.0.1\nPort {port}\nUserKnownHostsFile known\nBatchMode yes\n\
             StrictHostKeyChecking accept-new\nIdentityAgent none\nIdentityFile none\n\
             KexAlgorithms curve25519-sha256\nRemoteCommand echo inside\n"
        ),
    );
    // As root, sshd wants the empty folder that its service would have made.
    let _server = store.serve(
        "ssh-keygen -q -t ed25519 -N '' -f host; [ $(id -u) != 0 ] || mkdir -p /run/sshd
         /usr/sbin/sshd -D -e -f sshd_config",
        "Server listening",
    );
    let log_in = || store.sh(&login.replacen("ssh ", "ssh -F ssh_config ", 1));

    let keys = store.sh(listing).ok();
    assert_eq!(keys.lines().count(), 3, "{keys}");
    for key in keys.lines() {
        store.file("authorized", key);
        assert!(log_in().ok().ends_with("inside"));
    }
    store.sh("cp host.pub authorized").ok();
    log_in().fails(255, "Permission denied");
}

#[test]
fn ssh_keygen_signs_a_file_through_an_agent() {
    let store = Store::with(&[("p256", "p256")]);
    store.sh(&guide("ssh-agent", "p256")).ok();
    store.sh("ssh-keygen -Y check-novalidate -n file -s message.sig < message").ok();
}
