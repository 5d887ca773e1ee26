//! The guide's back ends, unmodified, and a browser.

use base64::prelude::{BASE64_STANDARD, Engine};
use donjon_test_needs::needs;
use donjon_tests::{Outcome, Platform, eventually, free_port, platform};

use crate::support::{Front, Program, guide, without_network};

fn recipe(words: &str, port: u16) -> String {
    guide(words).replace("8080", &port.to_string())
}

pub fn apache(front: &Front, port: u16) -> Program {
    let log = format!("CustomLog {} \"%a %U %>s\"\n", front.path("access.log"));
    Program::apache(front, port, &["remoteip"], &(recipe("RemoteIP", port) + &log))
}

/// Chromium takes the site's key on trust, as it would from a public authority.
fn browse(front: &Front, path: &str) -> String {
    front.file("public.pem", front.run("donjon key pub web --in web").ok());
    front.run("openssl pkey -pubin -in public.pem -outform DER -out public.der").ok();
    let digest = hex::decode(&front.run("sha256sum public.der").ok()[..64]).unwrap();
    let mut chromium = front.program(&format!(
        "chromium --headless --no-sandbox --disable-gpu --disable-dev-shm-usage --no-proxy-server \
         --disable-background-networking --disable-component-update --user-data-dir=browser \
         --ignore-certificate-errors-spki-list={} --dump-dom https://example.org:{}{path}",
        BASE64_STANDARD.encode(digest),
        front.port
    ));
    chromium.arg("--host-resolver-rules=MAP example.org 127.0.0.1, MAP * ~NOTFOUND");
    Outcome::of(chromium.env("TMPDIR", front.path("")), b"").ok()
}

#[needs(root)]
#[test]
fn apache_serves_a_browser_and_learns_its_address() {
    without_network(|| {
        let port = free_port();
        let front = Front::serving(port, "proxy_protocol = true");
        front.file("page.html", "<!doctype html><p>from Apache</p>");
        let _apache = apache(&front, port);

        assert!(browse(&front, "/page.html").contains("from Apache"));
        front.curl("example.org/page.html", "--interface 127.0.0.9 --tls-max 1.2").ok();
        let is_logged =
            || front.read("access.log").contains(&format!("{} /page.html 200", client_address()));
        eventually("Apache logs the client's address", || is_logged().then_some(()));
    });
}

#[test]
fn nginx_speaks_http2_end_to_end() {
    let port = free_port();
    let front = Front::serving(port, "proxy_protocol = true\nalpn = 'h2'");
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
    let temporary = temporary.map(|it| format!("{it}_temp_path {};", front.path(it))).concat();
    let configuration = format!(
        "daemon off; master_process off; pid {}; error_log stderr; events {{}}
        http {{ {temporary} access_log off;
            server {{\n{} return 200 '$remote_addr $server_protocol $uri,'; }} }}",
        front.path("nginx.pid"),
        recipe("real_ip_header", port)
    );
    let file = front.file("nginx.conf", configuration);
    let _nginx = Program::start(&front, &["/usr/sbin/nginx", "-e", "stderr", "-c", &file], port);

    let answers = front.curl("example.org/[1-2]", "--interface 127.0.0.9").ok();
    assert_eq!(answers, format!("{0} HTTP/2.0 /1,{0} HTTP/2.0 /2,", client_address()));
    front.await_count("accepted_total", 1);
}

/// As the enclave sees a client that calls from 127.0.0.9. In a VM, that is QEMU's name for the host.
fn client_address() -> &'static str {
    if platform() == Platform::Vm { "100.127.254.2" } else { "127.0.0.9" }
}
