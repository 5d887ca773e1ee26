//! Changing the configuration, and stopping, while clients are being served.

use std::net::TcpListener;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use donjon_tests::{Machine, eventually, free_port, is_alive};

use crate::support::peer::{self, dial, ping, rest};
use crate::support::{Front, backend, site};

fn served_chain(front: &Front) -> Vec<rustls::pki_types::CertificateDer<'static>> {
    front.connect().conn.peer_certificates().unwrap().into()
}

#[test]
fn no_connection_is_lost_to_a_reload() {
    let echo = backend::echo();
    let front = Front::serving(echo, "");
    front.inside_key("next", "p256", "example.org");
    let (pid, mut open, is_over) = (front.pid("web"), front.connect(), AtomicBool::new(false));
    let sites = [site(echo, ""), site(echo, "").replace("web", "next").replace("chain", "next")];

    let outcomes = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Relaxed) {
                ping(&mut front.connect()).unwrap();
                std::thread::sleep(std::time::Duration::from_millis(2));
            }
        });
        let outcomes: Vec<_> = (0..6).map(|round| front.deploy(&sites[round % 2])).collect();
        is_over.store(true, Relaxed);
        outcomes
    });
    outcomes.into_iter().for_each(|outcome| drop(outcome.ok()));
    ping(&mut open).unwrap();
    assert_eq!((front.pid("web"), served_chain(&front)), (pid, front.certificates("next.pem")));
}

#[test]
fn a_chain_is_mended_and_a_bad_file_is_refused_while_the_old_one_serves() {
    let echo = backend::echo();
    let front = Front::serving(echo, "");
    let good = front.certificates("chain.pem");
    let with = |file: &str| front.deploy(&site(echo, "").replace("chain.pem", file));

    let backwards =
        format!("\u{feff}Ours:\n{}\n{}", front.read("issuer.pem"), front.read("chain.leaf"));
    front.file("backwards.pem", backwards.replace('\n', "\r\n"));
    assert!(with("backwards.pem").stderr.contains("backwards.pem is out of order"));
    assert_eq!(served_chain(&front), good);

    front.outside_key("other", "example.org");
    // A new port takes a restart, which a bad file is not worth.
    let pid = front.pid("web");
    front.deploy(&site(free_port(), "").replace("chain", "other")).fails(1, "does not match");
    assert_eq!(front.pid("web"), pid);
    with("other.pem")
        .fails(1, "site example.org: the certificate in other.pem does not match the key `web`");
    with("absent.pem").fails(1, "cannot read absent.pem");
    with("other.key").fails(1, "other.key");
    front.deploy(&site(echo, "").replace("web", "lost")).fails(1, "`lost`");
    front.deploy(&site(echo, "bakend = 1")).fails(1, "site.toml: line 7: unknown field `bakend`");
    front.deploy(&site(echo, "")).ok();
    front.run("donjon deploy web site.toml --env A=b").fails(1, "takes one .toml file");
    front.run("donjon key delete web --in web").fails(1, "the key `web` is in use");
    assert_eq!(served_chain(&front), good);

    // A chain that is stored with its key is renewed with no deploy.
    let stored = site(echo, "").replace("certificate = \"chain.pem\"", "");
    front.deploy(&stored).fails(1, "the key `web` has no certificate");
    front.run("donjon key cert web chain.pem --in web").ok();
    front.deploy(&stored).ok();
    front.issue("chain", "example.org");
    assert_eq!(served_chain(&front), good);
    front.run("donjon key cert web chain.pem --in web").ok();
    assert!(
        served_chain(&front) != good && served_chain(&front) == front.certificates("chain.pem")
    );

    // It is for the right key, but has an extension that nobody knows and all must understand.
    front.file("odd.cnf", "1.2.3.4=critical,DER:0500");
    front.authority("issuer", "-in chain.csr -out odd.pem -extfile odd.cnf");
    front.run("donjon key cert web odd.pem --in web").fails(1, "the certificate cannot be used");
    let pinning = site(echo, "backend_certificate = 'odd.pem'");
    front.deploy(&pinning).fails(1, "the pinned certificate cannot be used");
    front.deploy(&stored).ok();
    assert_eq!(served_chain(&front), front.certificates("chain.pem"));
}

#[test]
fn only_the_owner_changes_the_configuration() {
    let (front, caller, address) =
        (Front::new(), Machine::default(), format!("127.0.0.1:{}", free_port()));
    front.run(&format!("donjon start tls --name web --listen {address}")).ok();
    front.deploy(&site(backend::page("hello"), "")).ok();
    front.run("donjon grant web helper --allow manage:* sign:* call:* --out token").ok();
    let (token, host) = (front.path("token"), front.host_key());
    caller
        .donjon(&["connect", "web", &address, "--token", &token, "--trust-simulated", &host])
        .ok();

    caller.donjon(&["key", "pub", "web", "--in", "web"]).ok();
    let strict =
        front.file("strict.toml", format!("strict_names = true\n{}", front.read("site.toml")));
    assert_eq!(caller.donjon(&["deploy", "web", &strict]).status, 3);
    assert_eq!(caller.donjon(&["metrics", "web"]).status, 3);
    assert_eq!(front.curl("127.0.0.1", "--insecure").ok(), "hello");
    front.run("donjon deploy web strict.toml").ok();
    front.curl("127.0.0.1", "--insecure").fails(35, "alert");
}

#[test]
fn a_stop_drains_and_a_start_serves_again_once_the_port_is_free() {
    let (front, site) = (Front::new(), site(backend::echo(), ""));
    front.deploy(&format!("drain_timeout = '10s'\n{site}")).ok();
    let (pid, mut client) = (front.pid("web"), front.connect());
    ping(&mut client).unwrap();
    let mut stop = front.program("donjon stop web").spawn().unwrap();
    eventually("the port closes", || dial(front.port).err());
    ping(&mut client).unwrap();
    drop(client);
    assert!(stop.wait().unwrap().success() && !is_alive(pid));

    let squatter = TcpListener::bind(("127.0.0.1", front.port)).unwrap();
    let start = front.run("donjon start tls --name web");
    assert!(start.status == 0 && start.stderr.contains("`web` serves nothing"), "{start:?}");
    assert!(front.log().contains("Address already in use") && front.metric("listeners") == 0);
    drop(squatter);
    eventually("it listens", || (front.metric("listeners") == 1).then_some(()));

    // A client that never leaves does not keep it running.
    let mut client = peer::connect(front.client_settings(), front.port).unwrap();
    ping(&mut client).unwrap();
    front.deploy(&format!("drain_timeout = '50ms'\n{site}")).ok();
    front.run("donjon stop web").ok();
    assert!(rest(client).1.is_some());
}
