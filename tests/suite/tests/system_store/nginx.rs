//! Debian's nginx, with Debian's configuration.

use donjon_test_needs::needs;

use crate::guide;
use crate::site::{self, SITES, assert_served_by, visit};
use crate::system::{RESTART_STORE, System};

pub const WORKERS: usize = 4;
pub const START: &str = "env -i /usr/sbin/nginx &>/run/nginx-start.log";

/// With `reuseport` the kernel spreads connections over all workers.
const WATCHING: &str = "# /etc/nginx/conf.d/watching.conf
    add_header Worker $pid;
    server { listen 443 ssl reuseport default_server; ssl_reject_handshake on; }";

pub fn configure(system: &System) {
    let workers = format!("s/^worker_processes .*/worker_processes {WORKERS};/");
    system.sh(&format!("sed -i '{workers}' /etc/nginx/nginx.conf")).ok();
    system.write("/var/www/html/index.html", "hello");
    system.configure(WATCHING);
    system.configure(&guide::block("ssl_engine"));
    for site in SITES {
        system.configure(&site::adapted(&guide::block("ssl_certificate_key"), site));
    }
}

/// Returns once the workers from before have gone.
fn reload_by(system: &System, command: &str) {
    let old = system.sh("pgrep -d, -P $(</run/nginx.pid)").ok();
    system.sh(command).ok();
    system.until(&format!("! ps -p {old}"));
}

#[needs(root)]
#[test]
fn every_worker_signs_across_reloads_restarts_and_an_upgrade() {
    let system = System::for_sites();
    site::generate(&system);
    configure(&system);
    system.sh(START).ok();
    let first = assert_served_by(&system, WORKERS);
    assert_eq!(site::users_of(&system, &first), "www-data");

    reload_by(&system, "nginx -s reload");
    let workers = assert_served_by(&system, WORKERS);
    assert!(workers.is_disjoint(&first));

    system.sh(RESTART_STORE).ok();
    assert_eq!(assert_served_by(&system, WORKERS), workers);

    let store = system.store_processes();
    system.sh("donjon system install --memory 512M").ok();
    assert_ne!(system.store_processes(), store);
    assert_eq!(assert_served_by(&system, WORKERS), workers);

    let audit = system.sh("donjon audit keys --json").json();
    let signers = audit.as_array().unwrap().iter().filter(|it| it["operation"] == "sign");
    let signers: Vec<_> = signers.filter(|it| it["caller"] == "www-data").collect();
    assert!(SITES.iter().all(|site| signers.iter().any(|it| it["target"] == *site)), "{audit}");
}

#[needs(root)]
#[test]
fn a_running_server_loses_the_keys_that_its_grant_loses() {
    let system = System::for_sites();
    site::generate(&system);
    configure(&system);
    system.sh(START).ok();
    assert_served_by(&system, 1);

    system.sh(&guide::block("--allow").replace("sign:web", "sign:ec")).ok();
    visit(&system, "ec", "1.3").ok();
    visit(&system, "rsa", "1.3").fails(35, "curl");

    system.sh(&guide::block("revoke").replace("sign:web", "'sign:*'")).ok();
    visit(&system, "ec", "1.3").fails(35, "curl");
    system.sh("nginx -s stop").ok();
    system.until("! pgrep nginx");
    system.sh(START).ok();
    assert_served_by(&system, 1);
}
