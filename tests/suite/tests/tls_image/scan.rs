//! testssl.sh, on a network that has only the site.

use std::io::{Read, Write};

use donjon_test_needs::needs;

use crate::support::backend::Backend;
use crate::support::{Front, site, without_network};

/// The scan judges the back end's headers too.
const ANSWER: &str = "HTTP/1.0 200 OK\r\nStrict-Transport-Security: max-age=31536000\r\n\
                      X-Frame-Options: DENY\r\nContent-Length: 0\r\n\r\n";

/// Gives the names of the checks that were made.
fn scan(sections: &str) -> Vec<String> {
    let front = Front::new();
    front.inside_key("rsa", "rsa2048", "example.org");
    // A certificate with under 60 days left, or with no place to ask about revocation, is a finding.
    for stem in ["chain", "rsa"] {
        front.issue_with(stem, "example.org", "-days 89");
    }
    let page = Backend::new().serve(|mut socket| {
        socket.read(&mut [0; 4096]).and_then(|_| socket.write_all(ANSWER.as_bytes()))
    });
    let both = site(page, "alpn = 'http/1.1'").replace("\"web\"", "['rsa', 'web']");
    front.deploy(&both.replace("\"chain.pem\"", "['rsa.pem', 'chain.pem']")).ok();
    let line = format!(
        "testssl --quiet --warnings off --color 0 --nodns none --ip 127.0.0.1 --add-ca root.pem \
         --jsonfile report.json {sections} example.org:{}",
        front.port
    );
    let outcome = front.run(&line);
    let report: serde_json::Value = serde_json::from_str(&front.read("report.json")).unwrap();
    let findings = report.as_array().unwrap();
    let is_mild = |it: &&serde_json::Value| {
        ["OK", "INFO", "LOW", "WARN", "DEBUG"].contains(&it["severity"].as_str().unwrap())
    };
    let grave: Vec<_> = findings.iter().filter(|it| !is_mild(it)).collect();
    assert!(grave.is_empty(), "{grave:#?}\n{}", outcome.stdout);
    findings.iter().map(|it| it["id"].as_str().unwrap().into()).collect()
}

#[needs(root)]
#[test]
fn testssl_finds_no_old_protocol() {
    without_network(|| {
        let checks = scan("--protocols");
        assert!(["TLS1_3", "SSLv3"].iter().all(|it| checks.contains(&it.to_string())));
    });
}

#[needs(root)]
#[test]
#[ignore = "a soak test"]
fn soak_testssl_finds_nothing_of_medium_severity_or_above() {
    without_network(|| {
        let checks = scan("");
        assert!(
            ["heartbleed", "ROBOT", "cipher_order"]
                .iter()
                .all(|it| checks.contains(&it.to_string()))
        );
    });
}
