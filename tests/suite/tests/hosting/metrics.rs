//! Reads a server's metrics, and holds every scrape to Prometheus's text format.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::TcpStream;

use crate::server::Server;

/// Each series, with its labels as they were printed.
#[derive(Debug)]
pub struct Metrics(BTreeMap<String, u64>);

fn get(port: u16, path: &str) -> String {
    let (mut socket, mut answer) =
        (TcpStream::connect(("127.0.0.1", port)).unwrap(), String::new());
    socket.write_all(format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n").as_bytes()).unwrap();
    socket.read_to_string(&mut answer).unwrap();
    answer
}

fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphabetic())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

fn is_label(text: &str) -> bool {
    let parts = text.strip_suffix('"').and_then(|it| it.split_once("=\""));
    parts.is_some_and(|(name, value)| is_name(name) && !value.contains(['"', '\\']))
}

impl Metrics {
    pub fn scrape(port: u16) -> Self {
        let answer = get(port, "/metrics");
        let (head, body) = answer.split_once("\r\n\r\n").unwrap();
        assert!(head.contains(" 200 ") && head.contains("text/plain; version=0.0.4"), "{head}");
        assert!(head.lines().any(|it| it == format!("Content-Length: {}", body.len())), "{head}");
        assert!(body.ends_with('\n'));

        let (mut families, mut samples) = (Vec::new(), BTreeMap::new());
        for line in body.lines() {
            match line.split(' ').collect::<Vec<_>>()[..] {
                ["#", "HELP", name, _, ..] if is_name(name) && !families.contains(&name) => {}
                ["#", "TYPE", name, kind @ ("counter" | "gauge")] if !families.contains(&name) => {
                    assert_eq!(kind == "counter", name.ends_with("_total"), "{line}");
                    families.push(name);
                }
                [series, value] => {
                    let split = series.strip_suffix('}').and_then(|it| it.split_once('{'));
                    let (name, labels) = split.unwrap_or((series, ""));
                    assert!(is_name(name) && families.last() == Some(&name), "{line}");
                    assert!(labels.split_terminator(',').all(is_label), "{line}");
                    assert!(samples.insert(series.into(), value.parse().unwrap()).is_none());
                }
                _ => panic!("not Prometheus's text format: {line}"),
            }
        }
        Self(samples)
    }

    /// Over all the series of one metric.
    #[track_caller]
    pub fn sum(&self, name: &str) -> u64 {
        let name = format!("donjon_{name}");
        let family = self.0.iter().filter(|(series, _)| series.split('{').next() == Some(&name));
        let sum = family.map(|(_, value)| *value).reduce(|a, b| a + b);
        sum.unwrap_or_else(|| panic!("no {name} in {self:#?}"))
    }
}

#[test]
fn metrics_follow_each_users_enclaves() {
    let server = Server::new(&[]);
    assert_eq!(server.metrics().sum("runs_total"), 0);
    assert!(get(server.metrics_port, "/").contains(" 404 "));

    let user = server.user();
    user.start("app", &[]).ok();
    let metrics = server.metrics();
    assert_eq!(metrics.0[&format!("donjon_enclaves{{user=\"{}\"}}", user.key)], 1);
    assert!(metrics.sum("memory_bytes") > 1 << 20 && metrics.sum("disk_bytes") > 1 << 20);
    assert!(metrics.sum("sessions_total") > 0);

    let restarts = metrics.sum("restarts_total");
    donjon_tests::signal(server.enclaves()[0], "KILL");
    donjon_tests::eventually("the restart is counted", || {
        (server.metrics().sum("restarts_total") == restarts + 1).then_some(())
    });

    // So is one of the workload alone, where that has a process of its own.
    user.line("call app erlang:node").ok();
    donjon_tests::kill(user.workload_pid("app"));
    donjon_tests::eventually("the workload's restart is counted", || {
        // A node without code starts at its first call.
        user.line("call app erlang:node");
        (server.metrics().sum("restarts_total") == restarts + 2).then_some(())
    });
}
