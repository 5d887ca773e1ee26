//! The client behind an HTTP proxy.

use std::io::{BufRead, BufReader, Write};
use std::sync::mpsc;

use base64::prelude::{BASE64_STANDARD, Engine};
use donjon_tests::Outcome;

use crate::relay;
use crate::server::Server;

#[test]
fn the_client_honours_https_proxy_and_no_proxy() {
    let server = Server::new(&[]);
    let (user, (log, requests)) = (server.user(), mpsc::channel());
    let proxy = relay::in_front_of(server.address(), move |mut client| {
        let lines = BufReader::new(client).lines().map_while(Result::ok);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        log.send(head[0].clone()).unwrap();
        let credentials = BASE64_STANDARD.encode("staff:p@ss word");
        let known = head.contains(&format!("Proxy-Authorization: Basic {credentials}"));
        let status = if known { "200 OK" } else { "407 Proxy Authentication Required" };
        client.write_all(format!("HTTP/1.1 {status}\r\nVia: test\r\n\r\n").as_bytes()).unwrap();
        known.then(Vec::new)
    });
    let run = |variables: &[(&str, &str)]| {
        let mut command = user.remotely("run", &["job.erl", "hello"]);
        let outcome = Outcome::of(command.envs(variables.iter().copied()), b"");
        (outcome, requests.try_iter().collect::<Vec<_>>())
    };
    let good = format!("http://staff:p%40ss%20word@{proxy}/");
    let connect = [format!("CONNECT {} HTTP/1.1", server.address())];

    for (name, exempt, expected) in [
        ("HTTPS_PROXY", "", &connect[..]),
        ("https_proxy", "localhost", &connect),
        ("HTTPS_PROXY", "localhost, 127.0.0.1", &[]),
        ("HTTPS_PROXY", "*", &[]),
    ] {
        let (outcome, seen) = run(&[(name, &good), ("NO_PROXY", exempt)]);
        assert_eq!((outcome.ok().as_str(), &seen[..]), ("hello", expected), "{name}, {exempt}");
    }
    let (outcome, _) = run(&[("HTTPS_PROXY", &format!("http://staff:mistyped@{proxy}"))]);
    assert!(!outcome.fails(1, "407").stderr.contains("mistyped"));
}
