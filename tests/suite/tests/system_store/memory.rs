//! What a reader of the web server's memory finds of its keys.

use donjon_test_needs::needs;

use crate::nginx::{self, START, WORKERS};
use crate::site::{self, SITES, assert_served_by};
use crate::system::System;

const IMPORT: &str = "openssl genpkey -quiet -algorithm RSA -out rsa.key
    openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out ec.key
    donjon key import rsa rsa.key
    donjon key import ec ec.key";
const LOAD: &str = "while true; do
        curl -sk --no-sessionid -H 'Connection: close' 'https://{rsa,ec}.example.org/?[1-4]' || true
    done &>/dev/null & echo $!";
const DUMP: &str = "rm -f core.*; gcore $(</run/nginx.pid) $(pgrep -P $(</run/nginx.pid))";
const USE_FILES: &str = r#"rm /etc/nginx/modules-enabled/pkcs11.conf
    sed -i 's|"engine:.*object=\(.*\)"|/run/root/\1.key|' /etc/nginx/conf.d/*.example.org.conf"#;
const PIECE: usize = 8;

/// Lines for `grep`: pieces of the key's private numbers in both byte orders.
fn pieces(system: &System, site: &str) -> Vec<u8> {
    let text = system.sh(&format!("openssl pkey -in {site}.key -noout -text")).ok();
    let mut numbers: Vec<Vec<u8>> = Vec::new();
    let mut is_private = false;
    for line in text.lines() {
        if !line.starts_with(' ') {
            is_private =
                ["priv", "prime", "exponent", "coeff"].iter().any(|it| line.starts_with(it));
            numbers.push(Vec::new());
        } else if is_private {
            numbers.last_mut().unwrap().extend(hex::decode(line.replace([' ', ':'], "")).unwrap());
        }
    }
    numbers.extend(numbers.clone().into_iter().map(|it| it.into_iter().rev().collect()));
    let pieces = numbers.iter().flat_map(|number| number.windows(PIECE));
    pieces.filter(|piece| !piece.contains(&b'\n')).collect::<Vec<_>>().join(&b'\n')
}

/// Dumps each process of nginx under load. Gives how many dumps hold a piece of each site's key.
fn dumps_with_keys(system: &System) -> [usize; 2] {
    system.sh(START).ok();
    let load = system.sh(LOAD).ok();
    assert_served_by(system, WORKERS);
    system.sh(&format!("{DUMP}; kill {load}; nginx -s stop")).ok();
    system.until("! pgrep nginx");

    let holding = |patterns: &str| {
        let found = system.sh(&format!("LC_ALL=C grep -laF {patterns} core.*"));
        assert!(matches!(found.status, 0 | 1), "{found:?}");
        found.stdout.lines().count()
    };
    assert_eq!(holding("rsa.example.org"), WORKERS + 1);
    SITES.map(|site| holding(&format!("-f {site}.pieces")))
}

#[needs(root)]
#[test]
fn no_core_dump_of_nginx_holds_any_part_of_a_key() {
    let system = System::for_sites();
    system.sh(IMPORT).ok();
    site::certify(&system);
    for site in SITES {
        system.write(&format!("{site}.pieces"), pieces(&system, site));
    }
    nginx::configure(&system);
    assert_eq!(dumps_with_keys(&system), [0, 0]);

    system.sh(USE_FILES).ok();
    assert_eq!(dumps_with_keys(&system), [WORKERS + 1; 2]);
}
