//! Shows why a workload has gone down.

use std::io::Write;

use donjon_admin::{Enclave, Opening};
use donjon_protocol::deploy::{STOPPED_FOR_RESTART, TRIAL_FAILED};
use donjon_protocol::log::Filter;
use donjon_session::Error;

use crate::Owner;

/// If `error` says that the workload has gone down, shows the end of its log.
pub fn show_why_it_ended(owner: &Owner, enclave: &mut Enclave, error: &Error) {
    const LINES: usize = 50;
    let (mut log, filter) = (Vec::new(), Filter { since: 0, tail: Some(1000) });
    if error.is_interruption()
        && let Ok(mut session) = enclave.open(Opening::Never)
        && session.read_log(filter, false, |entry| log.write_all(&entry.bytes)).is_ok()
    {
        let log = String::from_utf8_lossy(&log);
        let mut lines: Vec<_> =
            log.lines().map(|line| line.chars().take(400).collect::<String>()).collect();
        // Only a failed trial's own lines explain it.
        let last = |lines: &[String], start: &str| {
            lines.iter().rposition(|line| {
                line.strip_prefix("donjon: ").is_some_and(|it| it.starts_with(start))
            })
        };
        if let Some(end) =
            last(&lines, TRIAL_FAILED).filter(|_| error.to_string().contains("did not boot"))
        {
            lines.truncate(end);
            lines.drain(..last(&lines, STOPPED_FOR_RESTART).map_or(0, |before| before + 1));
        }
        owner.notice(format!(
            "the log, which `donjon logs {}` prints whole, ends:\n{}",
            enclave.name,
            lines[lines.len().saturating_sub(LINES)..].join("\n")
        ));
    }
}
