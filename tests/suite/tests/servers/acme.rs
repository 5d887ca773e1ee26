//! From a stock nginx to HTTPS and on to a renewal, with pebble as the authority.

use crate::system::System;
use crate::{guide, nginx};

const PEBBLE: &str = r#"{"pebble": {
    "listenAddress": "127.0.0.1:14000", "managementListenAddress": "127.0.0.1:15000",
    "certificate": "pebble.crt", "privateKey": "pebble.key", "httpPort": 80, "tlsPort": 443
}}"#;
/// It checks each challenge, but neither dawdles nor rejects good nonces, as it does by default.
const START_PEBBLE: &str = "
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost \
        -addext subjectAltName=DNS:localhost -keyout pebble.key -out pebble.crt
    PEBBLE_VA_NOSLEEP=1 PEBBLE_WFE_NONCEREJECT=0 pebble -config pebble.json &>/run/pebble.log &";
const FETCH_ROOT: &str = "curl -sf --cacert pebble.crt -o root.crt https://localhost:15000/roots/0";

/// The certificate that a visitor is shown, having checked it and its key's signature.
fn served(system: &System, field: &str) -> String {
    let script = format!(
        "openssl s_client -connect example.org:443 -verify_hostname example.org -CAfile root.crt \
            -verify_return_error | openssl x509 -noout {field}"
    );
    system.sh(&script).ok()
}

#[test]
fn five_commands_bring_https_and_a_sixth_renews_it() {
    let Some(system) = System::new() else { return };
    system.write("pebble.json", PEBBLE);
    system.sh(START_PEBBLE).ok();
    system.until(FETCH_ROOT);
    system.write("/var/www/html/index.html", "hello");
    system.sh(nginx::START).ok();

    let commands: Vec<_> = guide::block("key gen").lines().collect();
    let [first @ .., reload] = <[&str; 5]>::try_from(commands).unwrap();
    first.iter().for_each(|command| drop(system.sh(command).ok()));
    system.configure(guide::block("ssl_engine"));
    system.configure(guide::block("ssl_certificate_key"));
    nginx::reload_by(&system, reload);
    assert_eq!(system.sh("curl -sS --cacert root.crt https://example.org/").ok(), "hello");
    let (key, serial) = (system.sh("donjon key pub web").ok(), served(&system, "-serial"));
    assert_eq!(served(&system, "-pubkey"), key);

    nginx::reload_by(&system, guide::block("--renew-hook"));
    assert_ne!(served(&system, "-serial"), serial);
    assert_eq!(served(&system, "-pubkey"), key);

    // Of all that was written, only the ACME account's file holds a private key.
    let found = system.sh("grep -rlI 'PRIVATE KEY-----' /run/layers/{etc,var}/upper").ok();
    assert!(found.lines().count() == 1 && found.contains("/lego/accounts/"), "{found}");
}
