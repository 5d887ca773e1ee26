//! What a core dump of Apache gives away, behind the enclave and with mod_ssl.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::sync::Arc;

use donjon_test_needs::needs;
use donjon_tests::{Outcome, free_port};
use parking_lot::Mutex;

use crate::recipes;
use crate::support::{Front, Program, peer, site};

const PIECE: usize = 12;
const REQUEST: &str =
    "GET /page.html?a-marker-in-the-request HTTP/1.1\r\nHost: example.org\r\n\r\n";

/// The secrets of a session, as its client knows them.
#[derive(Debug, Default)]
struct Secrets(Mutex<Vec<Vec<u8>>>);

impl rustls::KeyLog for Secrets {
    fn log(&self, _: &str, _: &[u8], secret: &[u8]) {
        self.0.lock().push(secret.into());
    }
}

fn private_number(front: &Front) -> Vec<u8> {
    let text = front.run("openssl pkey -in known.key -noout -text").ok();
    let (_, digits) = text.split_once("pub:").unwrap().0.split_once("priv:").unwrap();
    hex::decode(digits.replace([' ', ':', '\n'], "")).unwrap()
}

/// Whether any piece of any of them is in the file, in either byte order.
fn holds(front: &Front, file: &str, secrets: &[Vec<u8>]) -> bool {
    let mirrored: Vec<Vec<u8>> =
        secrets.iter().map(|it| it.iter().rev().copied().collect()).collect();
    let pieces = secrets.iter().chain(&mirrored).flat_map(|secret| secret.windows(PIECE));
    let pieces: Vec<_> = pieces.filter(|piece| !piece.contains(&b'\n')).collect();
    front.file("pieces", pieces.join(&b'\n'));
    let found =
        Outcome::of(front.program(&format!("grep -qaFf pieces {file}")).env("LC_ALL", "C"), b"");
    assert!(matches!(found.status, 0 | 1), "{found:?}");
    found.status == 0
}

/// Dumps Apache while a connection to `port` is open.
fn found_in(front: &Front, apache: &Program, port: u16) -> BTreeSet<&'static str> {
    let (secrets, mut settings) = (Arc::new(Secrets::default()), front.client_settings());
    settings.key_log = secrets.clone();
    let (mut client, mut status) = (peer::connect(settings, port).unwrap(), [0; 12]);
    client.write_all(REQUEST.as_bytes()).and_then(|()| client.read_exact(&mut status)).unwrap();
    assert_eq!(&status, b"HTTP/1.1 200");
    front.run(&format!("gcore -o core {}", apache.pid())).ok();

    let line_of_the_file = front.read("known.key").lines().nth(2).unwrap().as_bytes()[..24].into();
    let sought = [
        ("request", vec![b"a-marker-in-the-request".into()]),
        ("private key", vec![private_number(front), line_of_the_file]),
        ("session keys", secrets.0.lock().clone()),
    ];
    let core = format!("core.{}", apache.pid());
    sought.iter().filter(|(_, it)| holds(front, &core, it)).map(|(name, _)| *name).collect()
}

#[needs(root)]
#[test]
fn a_core_dump_of_apache_holds_no_key() {
    // The key is imported, so that the test knows what to look for.
    let (front, plain, control) = (Front::new(), free_port(), free_port());
    front.outside_key("known", "example.org");
    front.run("donjon key import known known.key --in web").ok();
    let site =
        site(plain, "proxy_protocol = true").replace("web", "known").replace("chain", "known");
    front.deploy(&site).ok();
    front.file("page.html", "hello");
    assert_eq!(found_in(&front, &recipes::apache(&front, plain), front.port), ["request"].into());

    let (chain, key) = (front.path("known.pem"), front.path("known.key"));
    let lines = format!(
        "Listen 127.0.0.1:{control}\nSSLEngine on\nSSLCertificateFile {chain}\nSSLCertificateKeyFile {key}\n"
    );
    let found = found_in(&front, &Program::apache(&front, control, &["ssl"], &lines), control);
    assert_eq!(found, ["request", "private key", "session keys"].into());
}
