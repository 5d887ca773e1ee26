//! Counters and gauges in Prometheus's text format, served over a minimal HTTP.

use std::fmt::Write as _;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use donjon_launcher::frontend::DeadlineStream;

use super::Server;

#[derive(Default)]
pub struct Counters {
    pub sessions: AtomicU64,
    pub runs: AtomicU64,
    pub spares_used: AtomicU64,
    pub unknown_users: AtomicU64,
    pub failed_orders: AtomicU64,
}

impl Server {
    pub fn serve_metrics(self: &Arc<Self>, listener: TcpListener) -> crate::Result<()> {
        let server = self.clone();
        crate::spawn("metrics", move || {
            let busy = Arc::new(());
            let clients = listener.incoming();
            let clients = clients
                .flat_map(|it| it.inspect_err(|_| donjon_launcher::pause_after_failed_accept()));
            for client in clients.filter(|_| Arc::strong_count(&busy) <= 64) {
                let (server, busy) = (server.clone(), busy.clone());
                let _ = crate::spawn("scrape", move || drop((server.scrape(&client), busy)));
            }
        })
    }

    fn scrape(&self, mut client: &TcpStream) -> std::io::Result<()> {
        let request = DeadlineStream { client, deadline: Instant::now() + Duration::from_secs(5) };
        let head = BufReader::new(request.take(16 << 10)).lines().map_while(Result::ok);
        let head: Vec<_> = head.take_while(|line| !line.is_empty()).collect();
        let (status, body) = match head.first().is_some_and(|line| line.starts_with("GET /metrics"))
        {
            true => ("200 OK", self.metrics()),
            false => ("404 Not Found", "See /metrics\n".into()),
        };
        client.set_write_timeout(Some(Duration::from_secs(5)))?;
        let head = format!("HTTP/1.0 {status}\r\nContent-Type: text/plain; version=0.0.4\r\n");
        client.write_all(format!("{head}Content-Length: {}\r\n\r\n{body}", body.len()).as_bytes())
    }

    fn metrics(&self) -> String {
        let mut text = String::new();
        let mut family = |name: &str, help: &str, samples: Vec<(String, u64)>| {
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            let _ = writeln!(text, "# HELP donjon_{name} {help}\n# TYPE donjon_{name} {kind}");
            samples
                .iter()
                .for_each(|(labels, value)| _ = writeln!(text, "donjon_{name}{labels} {value}"));
        };
        let Counters { sessions, runs, spares_used, unknown_users, failed_orders } = &self.counters;
        for (name, help, counter) in [
            ("sessions_total", "Connections passed to named enclaves.", sessions),
            ("runs_total", "Enclaves claimed for a run.", runs),
            ("spares_used_total", "Runs whose enclave had been started ahead.", spares_used),
            (
                "unknown_users_total",
                "Orders from keys that are not in the users file.",
                unknown_users,
            ),
            ("failed_orders_total", "Orders of users that failed or met a quota.", failed_orders),
        ] {
            family(name, help, vec![(String::new(), counter.load(Relaxed))]);
        }

        let [mut enclaves, mut memory, mut disk, mut restarts] = [const { Vec::new() }; 4];
        for (key, account) in self.accounts.lock().clone() {
            let (user, running) = (format!("{{user=\"{key}\"}}"), account.running.lock());
            let named = running.named.values().map(|it| it.instance());
            let instances = named
                .chain(running.runs.iter().chain(&running.spare).map(|it| it.instance.clone()));
            enclaves.push((user.clone(), running.identities().count() as u64));
            memory.push((user.clone(), instances.flat_map(|it| it.resident_memory()).sum()));
            disk.push((user, account.disk.used()));
            restarts.extend(running.named.iter().map(|(name, supervisor)| {
                (format!("{{user=\"{key}\",name=\"{name}\"}}"), supervisor.restarts())
            }));
        }
        family("enclaves", "Enclaves that count against the user's quota.", enclaves);
        family("memory_bytes", "Resident memory of the user's enclaves.", memory);
        family("disk_bytes", "The user's sealed state and bundles.", disk);
        family("restarts_total", "Times that a named enclave was started again.", restarts);
        text
    }
}
