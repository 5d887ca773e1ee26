//! Each quota refuses by name, and binds one user only.

use donjon_test_needs::needs;
use donjon_tests::{Platform, free_port, platform};

use crate::server::Server;

#[test]
fn enclaves_and_memory() {
    // A VM counts for 2.25G with a limit of 256M, and for 3.25G with one of 1G.
    let quota = if platform() == Platform::Vm { "5G" } else { "1G" };
    let server = Server::new(&["--max-enclaves", "2", "--max-memory", quota]);
    let (user, small) = (server.user(), ["--memory", "256M"]);
    user.start("first", &small).ok();
    user.start("second", &["--memory", "1G"])
        .fails(1, &format!("memory, over the server's quota of {quota}"));
    user.start("second", &small).ok();
    user.start("third", &small).fails(1, "quota of 2 enclaves");
    user.run(&["--memory", "256M", "job.erl", "hello"]).fails(1, "quota of 2 enclaves");
    assert_eq!(server.metrics().sum("failed_orders_total"), 3);

    server.user().start("first", &["--memory", "1G"]).ok();
    user.donjon(&["stop", "first"]).ok();
    user.start("third", &small).ok();
}

#[needs(vm)]
#[test]
fn a_vm_counts_with_the_memory_that_its_bundle_needs() {
    let server = Server::new(&["--max-memory", "3328M"]);
    let (user, folder) = (server.user(), tempfile::tempdir().unwrap());
    let program = folder.path().join("large");
    std::fs::copy("/bin/true", &program).unwrap();
    std::fs::File::options().write(true).open(&program).unwrap().set_len(400 << 20).unwrap();
    user.start("app", &["--with", program.to_str().unwrap()])
        .fails(1, "memory, over the server's quota");
    user.start("app", &[]).ok();
}

#[test]
fn names() {
    let server = Server::new(&[]);
    let user = server.user();
    // As stopped enclaves leave them.
    for number in 1..256 {
        std::fs::create_dir_all(server.folder_of(&user, &format!("old-{number}"))).unwrap();
    }
    user.start("last", &[]).ok();
    user.start("more", &[]).fails(1, "may keep 256 enclaves");
    user.donjon(&["stop", "last"]).ok();
    user.start("last", &[]).ok();
}

#[test]
fn disk() {
    let mut server = Server::new(&["--max-disk", "1M"]);
    let user = server.user();
    let restart = |server: &mut Server, megabytes: u64| {
        assert_eq!(server.terminate(), Some(0));
        server.options[1] = format!("{megabytes}M");
        server.start();
    };
    user.start("app", &[]).fails(1, "disk quota of 1M");
    assert_eq!(server.metrics().sum("disk_bytes"), 0);

    restart(&mut server, 1000);
    user.start_job("app");
    let quota = (server.metrics().sum("disk_bytes") >> 20) + 8;
    restart(&mut server, quota);
    let hoard = |megabytes| user.donjon(&["call", "app", "job:hoard", megabytes]).json();
    assert_eq!(hoard("1"), "ok");
    assert_eq!(hoard("16"), serde_json::json!(["error", "enospc"]));
    let log = user.donjon(&["logs", "app"]).ok();
    assert!(log.contains("quota"), "the log does not say why the write failed: {log}");
    assert!(server.metrics().sum("disk_bytes") <= quota << 20);
    user.assert_answers("app");
}

#[test]
fn time() {
    let server = Server::new(&["--max-time", "3s"]);
    let user = server.user();
    user.start_job("app");
    let pid = user.pid("app");
    user.run(&["job.erl", "wait"]).fails(1, "time quota of 3s");
    // The named enclave is older than that run was.
    assert_eq!(user.pid("app"), pid);
}

#[test]
fn ports() {
    let [listen, connect] = [free_port(), free_port()].map(|port| port.to_string());
    let offered = ["--allow-listen", &listen, "--allow-connect", &connect];
    let server = Server::new(&offered);
    let (user, other) = (server.user(), server.user());
    for (flag, port) in [("--allow-listen", &connect), ("--allow-connect", &listen)] {
        user.start("app", &[flag, port]).fails(1, &format!("does not offer {flag} {port}"));
    }
    user.start("app", &offered).ok();

    let taken = format!("another user of the server listens on port {listen}");
    other.start("app", &offered).fails(1, &taken);
    user.donjon(&["stop", "app"]).ok();
    other.start("app", &offered).ok();
}
