//! The server's figures, for Prometheus.

use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::Server;
use crate::metrics::MetricsPage;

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
        crate::metrics::serve(listener, move || server.metrics())
    }

    fn metrics(&self) -> MetricsPage {
        let mut page = MetricsPage::default();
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
            page.add(name, help, vec![(String::new(), counter.load(Relaxed))]);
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
        page.add("enclaves", "Enclaves that count against the user's quota.", enclaves);
        page.add("memory_bytes", "Resident memory of the user's enclaves.", memory);
        page.add("disk_bytes", "The user's sealed state and bundles.", disk);
        page.add("restarts_total", "Times that a named enclave was started again.", restarts);
        page
    }
}
