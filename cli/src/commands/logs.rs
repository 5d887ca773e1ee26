//! `donjon logs`: what a workload has printed.

use std::io::{self, IsTerminal, Write};

use anyhow::Result;
use donjon_client::{Enclave, Error, Opening};
use donjon_protocol::identity::Name;
use donjon_protocol::session::LogView;

use crate::context::Context;
use crate::terminal::{self, notice};

pub fn logs(context: &Context, name: &Name, follow: bool, crash: bool) -> Result<()> {
    let view = match (follow, crash) {
        (_, true) => LogView::Crash,
        (true, _) => LogView::Follow,
        _ => LogView::Kept,
    };
    let mut out = io::stdout();
    let mut shown = Vec::new();
    loop {
        let mut is_backlog = true;
        let printed = context.open(name)?.1.logs(view, |bytes| {
            let fresh = if std::mem::take(&mut is_backlog) { after(bytes, &shown) } else { bytes };
            shown.extend_from_slice(fresh);
            shown.drain(..shown.len().saturating_sub(4096));
            let text = String::from_utf8_lossy(fresh);
            if context.json {
                writeln!(out, "{}", serde_json::json!({ "text": text }))?;
            } else if out.is_terminal() {
                out.write_all(terminal::harmless(&text).as_bytes())?;
            } else {
                out.write_all(fresh)?;
            }
            out.flush()
        });
        match printed {
            Err(error) if follow && error.is_interruption() => notice(error.to_string()),
            other => return Ok(other?),
        }
    }
}

/// What of a restarted enclave's log comes after the text that was `shown` last.
fn after<'a>(log: &'a [u8], shown: &[u8]) -> &'a [u8] {
    // A crash can lose the last lines, so ever more of the end is left off.
    let ends = (1..=shown.len()).rev().filter(|end| *end == shown.len() || shown[end - 1] == b'\n');
    let mut found =
        ends.filter_map(|end| Some(log.windows(end).rposition(|it| it == &shown[..end])? + end));
    &log[found.next().unwrap_or(0)..]
}

/// After a workload has gone down, shows the end of its log.
pub fn show_why_it_ended(enclave: &mut Enclave, error: &Error) {
    let mut log = Vec::new();
    if error.is_interruption()
        && let Ok(mut session) = enclave.open(Opening::Never)
        && session.logs(LogView::Kept, |bytes| log.write_all(bytes)).is_ok()
    {
        let log = String::from_utf8_lossy(&log);
        let lines: Vec<_> =
            log.lines().map(|line| line.chars().take(400).collect::<String>()).collect();
        notice(format!(
            "the log, which `donjon logs {}` prints whole, ends:\n{}",
            enclave.name,
            lines[lines.len().saturating_sub(50)..].join("\n")
        ));
    }
}
