//! Replicas of a tls enclave.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Command;

use donjon_test_needs::needs;
use donjon_tests::Outcome;

use crate::farm::Farm;
use crate::network::address;

const SITE: &str = r#"listen = "0.0.0.0:8443"
[[site]]
names = ["example.org"]
key = "web"
certificate = "chain.pem"
backend = "127.0.0.1:8080"
"#;

fn answer_with_own_number(farm: &Farm, host: usize) {
    let listener = farm.network.on(host, || TcpListener::bind("127.0.0.1:8080").unwrap());
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let _ = BufReader::new(&client).read_line(&mut String::new());
            let _ = writeln!(client, "host {host} answers");
        }
    });
}

#[track_caller]
fn resumes(farm: &Farm, host: usize, options: &str) -> bool {
    let line = format!(
        "120 openssl s_client -connect {}:8443 -servername example.org -CAfile chain.pem \
         -verify_return_error -ign_eof {options}",
        address(host)
    );
    let mut client = Command::new("timeout");
    let said =
        Outcome::of(client.args(line.split(' ')).current_dir(farm.path("")), b"hello\n").ok();
    assert!(said.contains(&format!("host {host} answers")), "{said}");
    said.contains("Reused, TLS")
}

#[needs(root)]
#[test]
fn replicas_resume_each_others_sessions_under_keys_that_no_state_holds() {
    let mut farm = Farm::of("tls", &["--allow-listen", "8443", "--allow-connect", "8080"]);
    (0..3).for_each(|host| answer_with_own_number(&farm, host));
    farm.sh(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem \
             -subj /CN=example.org -addext subjectAltName=DNS:example.org \
             -addext basicConstraints=CA:false -out chain.pem",
    )
    .ok();
    farm.line("key import web key.pem --in a").ok();
    farm.file("site.toml", SITE);
    farm.line("deploy a site.toml").ok();

    for version in ["-tls1_2", "-tls1_3"] {
        assert!(!resumes(&farm, 0, &format!("{version} -sess_out ticket")));
        assert!(resumes(&farm, 1, &format!("{version} -sess_in ticket")));
        assert!(resumes(&farm, 2, &format!("{version} -sess_in ticket")));
    }

    // A change brings new keys, and ends no ticket.
    assert!(!resumes(&farm, 0, "-tls1_2 -sess_out ticket"));
    farm.line("key gen other --type p256 --in a").ok();
    assert!(resumes(&farm, 1, "-tls1_2 -sess_in ticket"));

    // All that is left is the replica's sealed state and the owner's files, which give no key.
    assert!(!resumes(&farm, 0, "-tls1_2 -sess_out ticket"));
    farm.kill(1);
    farm.serve_with_back_end(1, &["--allow-listen", "8443", "--allow-connect", "8080"]);
    farm.line("sync a").ok();
    assert!(!resumes(&farm, 1, "-tls1_2 -sess_in ticket"));
    assert!(resumes(&farm, 2, "-tls1_2 -sess_in ticket"));
    assert!(!resumes(&farm, 0, "-sess_out ticket"));
    assert!(resumes(&farm, 1, "-sess_in ticket"));

    farm.line("expel c").ok();
    assert!(!resumes(&farm, 1, "-sess_in ticket"));
    assert!(!resumes(&farm, 1, "-sess_out ticket"));
    assert!(resumes(&farm, 0, "-sess_in ticket"));
    assert!(!resumes(&farm, 2, "-sess_in ticket"));
}
