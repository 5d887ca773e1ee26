//! The coordinator's figures, for Prometheus.

use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use donjon_host::metrics::{self, MetricsPage};

use crate::Coordinator;

#[derive(Default)]
pub struct CoordinatorCounters {
    pub connections: AtomicU64,
    pub unlocks: AtomicU64,
    pub records: AtomicU64,
    pub refusals: AtomicU64,
    pub older_states: AtomicU64,
    pub fenced: AtomicU64,
    pub catch_ups: AtomicU64,
    pub storage_failures: AtomicU64,
}

impl Coordinator {
    pub fn serve_metrics(self: &Arc<Self>, listener: TcpListener) -> donjon_host::Result<()> {
        let coordinator = self.clone();
        metrics::serve(listener, move || coordinator.counters.page())
    }
}

impl CoordinatorCounters {
    fn page(&self) -> MetricsPage {
        let mut page = MetricsPage::default();
        for (name, help, counter) in [
            ("connections", "Open connections. An enclave that runs keeps one.", &self.connections),
            ("unlocks_total", "Boots that were let run.", &self.unlocks),
            ("records_total", "Changes of state that were recorded.", &self.records),
            (
                "refusals_total",
                "Requests refused for their evidence or their owner.",
                &self.refusals,
            ),
            ("older_states_total", "Boots whose state was not the newest.", &self.older_states),
            (
                "fenced_total",
                "Copies that were told that another has taken their place.",
                &self.fenced,
            ),
            ("catch_ups_total", "Enclaves of which it had lost records.", &self.catch_ups),
            (
                "storage_failures_total",
                "Requests that its storage has failed.",
                &self.storage_failures,
            ),
        ] {
            page.add(
                &format!("coordinator_{name}"),
                help,
                vec![(String::new(), counter.load(Relaxed))],
            );
        }
        page
    }
}
