//! A workload as a client: TLS under the owner's authority, and name lookup.

use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};

use donjon_tests::{
    Machine, Outcome, Platform, Process, eventually, free_port, platform, with_loopback,
};

use crate::otp::Otp;

on_both_otps!(ssl_trusts_the_owners_authority_and_no_other, names_are_looked_up_by_the_launcher);

/// The paths of a fresh authority, and of the certificate for `localhost` that it issued.
pub struct Certificates {
    pub authority: String,
    pub certificate: String,
    pub key: String,
}

impl Certificates {
    pub fn make(machine: &Machine) -> Self {
        machine.make_certificates();
        let [authority, certificate, key] =
            ["ca.pem", "cert.pem", "key.pem"].map(|name| machine.path(name));
        Self { authority, certificate, key }
    }

    pub fn curl(&self, port: u16) -> Outcome {
        let mut curl = Command::new("curl");
        curl.args(["--silent", "--show-error", "--ipv4", "--noproxy", "*", "--max-time", "120"]);
        Outcome::of(
            curl.args(["--cacert", &self.authority, &format!("https://localhost:{port}/")]),
            b"",
        )
    }
}

fn openssl_server(certificates: &Certificates, port: u16) -> Process {
    let mut openssl = Command::new("openssl");
    openssl.args(["s_server", "-www", "-accept", &format!("127.0.0.1:{port}")]);
    openssl.args(["-cert", &certificates.certificate, "-key", &certificates.key]);
    let quiet = openssl.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    let server = Process::spawn(quiet);
    eventually("openssl listens", || TcpStream::connect(("127.0.0.1", port)).ok());
    server
}

fn ssl_trusts_the_owners_authority_and_no_other(otp: &Otp) {
    let (machine, port) = (Machine::default(), free_port());
    let certificates = Certificates::make(&machine);
    let _server = openssl_server(&certificates, port);
    machine.file("fetch.erl", include_str!("erlang/fetch.erl"));
    let port = port.to_string();
    let fetch = |arguments: &[&str]| {
        otp.run_command(
            &machine,
            &[&["--allow-connect", &with_loopback(&port)], arguments].concat(),
        )
    };
    let printed = |command: &mut Command| Outcome::of(command, b"").ok();

    let mut by_file = fetch(&["--file", &certificates.authority, "fetch.erl", &port, "ca.pem"]);
    assert_eq!(printed(&mut by_file), "HTTP/1.0 200");
    let mut by_bundle = fetch(&["fetch.erl", &port]);
    assert_eq!(printed(by_bundle.env("SSL_CERT_FILE", &certificates.authority)), "HTTP/1.0 200");
    assert_eq!(printed(by_bundle.env_remove("SSL_CERT_FILE")), "unknown_ca");
}

fn names_are_looked_up_by_the_launcher(otp: &Otp) {
    let machine = Machine::default();
    machine.file("dial.erl", include_str!("erlang/dial.erl"));
    // A VM reaches only one address of the host's loopback.
    let host = if platform() == Platform::Vm { "127.0.0.1" } else { "127.0.0.9" };
    let listener = TcpListener::bind((host, 0)).unwrap();
    let port = listener.local_addr().unwrap().port().to_string();
    // With its last dot this is a name to Erlang, yet the host resolves it without asking anyone.
    let dial = |options: &[&str]| {
        otp.run(&machine, &[options, &["dial.erl", &format!("{host}."), &port]].concat()).ok()
    };
    assert_eq!(dial(&["--allow-connect", &with_loopback(&port)]), format!("connected to {host}"));
    assert_eq!(dial(&[]), "nxdomain", "an enclave that may not connect has no resolver");

    // A name without a dot, as containers have. This one is the same address as a single number.
    let short = ["--allow-connect", &port, "dial.erl", "short", "2130706441"];
    assert_eq!(otp.run(&machine, &short).ok(), "127.0.0.9");
}
