//! `donjon verify https://…`, against the site and against those who pose as it.

use std::io::Write;

use donjon_protocol::encoding::{frame, read_frame};
use donjon_protocol::sites::{MAX_PROOF, PROOF_PROTOCOL, SiteProof};
use donjon_tests::{Machine, Outcome, Platform, platform};
use rustls::{ServerConnection, StreamOwned};

use crate::support::backend::{self, Backend};
use crate::support::{Front, peer, site};

fn verify(machine: &Machine, port: u16, options: &[&str]) -> Outcome {
    machine
        .donjon(&[&["verify", "--json", &format!("https://localhost:{port}/")], options].concat())
}

#[test]
fn a_visitor_verifies_the_site_over_its_own_port() {
    let front = Front::new();
    front.issue("chain", "example.org,localhost");
    // A site that wants client certificates still proves itself to anyone.
    front.deploy(&site(backend::echo(), "client_ca = 'root.pem'\nalpn = 'h2'")).ok();
    let mut trusting =
        front.command(&["verify", "--json", &format!("https://localhost:{}", front.port)]);
    let report = Outcome::of(trusting.env("SSL_CERT_FILE", front.path("root.pem")), b"").json();

    front.file("public.pem", front.run("donjon key pub web --in web").ok());
    front.run("openssl pkey -pubin -in public.pem -outform DER -out public.der").ok();
    assert_eq!(report["site_key"], front.run("sha256sum public.der").ok()[..64]);
    assert_eq!((&report["kind"], &report["owner"]), (&"tls".into(), &front.whoami().into()));
    assert!(report["keys_generated_inside"] == true && report["certificate_trusted"] == true);
    assert_eq!(front.metric("full_handshakes_total"), 0);

    if platform() != Platform::Hardware {
        let (visitor, host) = (Machine::default(), front.host_key());
        verify(&visitor, front.port, &[]).fails(3, "by a host that is not trusted");
        let report = verify(&visitor, front.port, &["--trust-simulated", &host]).json();
        assert!(report["evidence"] == "simulated" && report["certificate_trusted"] == false);
    }
    front
        .run(&format!("donjon verify http://localhost:{}", front.port))
        .fails(1, "such as https://");
    let insisting = |measurement: &str| {
        let policy = front.file("policy.toml", format!("measurements = ['{measurement}']"));
        verify(&front, front.port, &["--policy", &policy])
    };
    insisting(&"00".repeat(32)).fails(3, "the measurement is not the one expected");
    insisting(report["measurement"].as_str().unwrap()).ok();
}

#[test]
fn a_proof_cannot_be_relayed_even_with_a_copy_of_the_key() {
    let front = Front::new();
    front.outside_key("copied", "example.org");
    front.outside_key("other", "example.org");
    front.run("donjon key import copied copied.key --in web").ok();
    front
        .deploy(&site(backend::echo(), "").replace("web", "copied").replace("chain", "copied"))
        .ok();
    assert_eq!(verify(&front, front.port, &[]).json()["keys_generated_inside"], false);

    let impostor = |stem: &str, protocol: &[u8]| {
        let (server, port) = (front.server_settings(stem, protocol), front.port);
        let mut client = front.client_settings();
        client.alpn_protocols = vec![PROOF_PROTOCOL.into()];
        Backend::new().serve(move |socket| {
            let proof: SiteProof = read_frame(peer::connect(client.clone(), port)?, MAX_PROOF)?;
            let mut tls = StreamOwned::new(ServerConnection::new(server.clone()).unwrap(), socket);
            tls.write_all(&frame(&proof)).and_then(|()| tls.flush())
        })
    };
    verify(&front, impostor("copied", PROOF_PROTOCOL), &[]).fails(3, "made for another connection");
    verify(&front, impostor("other", PROOF_PROTOCOL), &[]).fails(3, "for another key");
    verify(&front, impostor("other", b"h2"), &[]).fails(3, "gives no proof of an enclave");
}
