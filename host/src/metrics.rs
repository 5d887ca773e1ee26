//! Counters and gauges in Prometheus's text format, served over a minimal HTTP.

use std::fmt::Write as _;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use donjon_launcher::frontend::DeadlineStream;

#[derive(Default)]
pub struct MetricsPage(String);

impl MetricsPage {
    /// Each sample has its labels, in their braces.
    pub fn add(&mut self, name: &str, help: &str, samples: Vec<(String, u64)>) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = writeln!(self.0, "# HELP donjon_{name} {help}\n# TYPE donjon_{name} {kind}");
        for (labels, value) in samples {
            let _ = writeln!(self.0, "donjon_{name}{labels} {value}");
        }
    }
}

pub fn serve(
    listener: TcpListener,
    page: impl Fn() -> MetricsPage + Send + Sync + 'static,
) -> crate::Result<()> {
    crate::spawn("metrics", move || {
        // Each scrape holds a clone while it lasts.
        let page = Arc::new(page);
        let clients = listener.incoming();
        let clients =
            clients.flat_map(|it| it.inspect_err(|_| donjon_launcher::pause_after_failed_accept()));
        for client in clients.filter(|_| Arc::strong_count(&page) <= 64) {
            let page = page.clone();
            let _ = crate::spawn("scrape", move || drop(scrape(&client, &*page)));
        }
    })
}

fn scrape(mut client: &TcpStream, page: &impl Fn() -> MetricsPage) -> std::io::Result<()> {
    let request = DeadlineStream { client, deadline: Instant::now() + Duration::from_secs(5) };
    let head = BufReader::new(request.take(16 << 10)).lines().map_while(Result::ok);
    let head: Vec<_> = head.take_while(|line| !line.is_empty()).collect();
    let (status, body) = match head.first().is_some_and(|line| line.starts_with("GET /metrics")) {
        true => ("200 OK", page().0),
        false => ("404 Not Found", "See /metrics\n".into()),
    };
    client.set_write_timeout(Some(Duration::from_secs(5)))?;
    let head = format!("HTTP/1.0 {status}\r\nContent-Type: text/plain; version=0.0.4\r\n");
    client.write_all(format!("{head}Content-Length: {}\r\n\r\n{body}", body.len()).as_bytes())
}
