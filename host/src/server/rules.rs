//! Who may use a server, and how much of it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use donjon_protocol::crypto::PublicKey;
use donjon_protocol::fault::Fault;
use donjon_protocol::identity::Limits;
use donjon_protocol::network::{Destination, Ports};

use crate::{Error, Result};

/// Each quota is for each user.
#[derive(Clone, Debug)]
pub struct Rules {
    pub users: PathBuf,
    /// Running at once.
    pub enclaves: usize,
    /// The sum of their memory limits.
    pub memory: u64,
    /// Sealed state and bundles.
    pub disk: u64,
    /// Of one `run`.
    pub time: Duration,
    pub listen: Vec<Ports>,
    pub connect: Vec<Destination>,
}

impl Rules {
    pub(super) fn check_ports(&self, limits: &Limits) -> std::result::Result<(), Fault> {
        limits.check_rule_counts().map_err(|error| Fault::limit(error.to_string()))?;
        let refuse = |option: String| {
            Err(Fault::limit(format!(
                "the server does not offer {option}; its operator can give `donjon serve` the \
                 same flag"
            )))
        };
        if let Some(rule) =
            limits.listen_rules().find(|it| !it.is_within(self.listen.iter().copied()))
        {
            return refuse(format!("--allow-listen {rule}"));
        }
        if let Some(rule) = limits.connect_rules().find(|it| !it.is_within(&self.connect)) {
            return refuse(format!("--allow-connect {rule}"));
        }
        Ok(())
    }
}

pub(super) fn read_users(path: &Path) -> Result<BTreeSet<PublicKey>> {
    let text = donjon_home::read_text(path)?;
    parse_users(&text).map_err(|problem| Error::Unusable(format!("{}, {problem}", path.display())))
}

/// A key on each line. What follows it, or a `#`, is a comment.
pub fn parse_users(text: &str) -> std::result::Result<BTreeSet<PublicKey>, String> {
    if text.lines().any(|line| line.trim_end().contains('\r')) {
        return Err("lines end in a lone carriage return; save it with line feeds".into());
    }
    let lines = (1..).zip(text.trim_start_matches('\u{feff}').lines());
    let keys = lines.filter_map(|(number, line)| {
        let key = line.split('#').next()?.split_whitespace().next()?;
        Some(key.parse().map_err(|error| format!("line {number}: {error}")))
    });
    keys.collect()
}
