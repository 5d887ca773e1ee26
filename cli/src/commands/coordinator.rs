//! `donjon coordinator`.

use std::path::PathBuf;

use anyhow::Result;
use donjon_coordinator::{Coordinator, CoordinatorKey, EtcdOptions};

use super::hosting::{bind, endings};
use crate::context::Context;
use crate::terminal::notice;

#[derive(clap::Args)]
pub struct CoordinatorArgs {
    /// HOST:PORT, for owners and enclaves alike
    #[arg(long, value_name = "ADDR")]
    listen: String,
    /// The owners who may use it, as lines from `donjon whoami`; changes count within a second
    #[arg(long, value_name = "FILE")]
    users: PathBuf,
    /// Keep the records in the etcd cluster that has these members, and not in DONJON_HOME
    #[arg(long, value_name = "URL", num_args = 1.., value_delimiter = ',')]
    etcd: Vec<String>,
    /// The CA certificates of etcd's members, in PEM [default: the system's]
    #[arg(long, value_name = "FILE", requires = "etcd")]
    etcd_cacert: Option<PathBuf>,
    /// The certificate to show etcd, in PEM
    #[arg(long, value_name = "FILE", requires_all = ["etcd", "etcd_key"])]
    etcd_cert: Option<PathBuf>,
    /// The private key of that certificate, in PEM
    #[arg(long, value_name = "FILE", requires = "etcd_cert")]
    etcd_key: Option<PathBuf>,
    /// Serve Prometheus metrics at this address
    #[arg(long, value_name = "ADDR")]
    metrics: Option<String>,
}

impl CoordinatorArgs {
    pub fn run(self, context: &Context) -> Result<()> {
        let Self { listen, users, etcd, etcd_cacert, etcd_cert, etcd_key, metrics } = self;
        let (listener, (_, ended)) = (bind(&listen)?, endings()?);
        let metrics = metrics.as_deref().map(bind).transpose()?;
        let (authorities, credentials) = (etcd_cacert, etcd_cert.zip(etcd_key));
        let etcd =
            (!etcd.is_empty()).then_some(EtcdOptions { urls: etcd, authorities, credentials });
        let key = CoordinatorKey::load_or_make(&context.home)?;
        let (address, public) = (listener.local_addr()?, key.public());
        let coordinator = Coordinator::open(&context.home, &key, users, etcd)?;
        metrics.map_or(Ok(()), |listener| coordinator.serve_metrics(listener))?;
        coordinator.serve(listener)?;
        notice(format!("the coordinator listens on {address}; its key is {public}"));
        // All that it has answered is stored, so there is nothing to finish.
        Ok(ended.recv()?)
    }
}
