//! Who may use a server, and how much of it.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use donjon_protocol::crypto::PublicKey;
use donjon_protocol::fault::Fault;
use donjon_protocol::identity::Limits;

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
    pub listen: Vec<RangeInclusive<u16>>,
    pub connect: Vec<RangeInclusive<u16>>,
}

impl Rules {
    pub(super) fn check_ports(&self, limits: &Limits) -> std::result::Result<(), Fault> {
        let ways =
            [("listen", &limits.listen, &self.listen), ("connect", &limits.connect, &self.connect)];
        for (way, wanted, allowed) in ways {
            if let Some(port) =
                wanted.iter().find(|port| !allowed.iter().any(|it| it.contains(port)))
            {
                return Err(Fault::limit(format!(
                    "the server does not offer --allow-{way} {port}; its operator can give \
                     `donjon serve` the same flag"
                )));
            }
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
