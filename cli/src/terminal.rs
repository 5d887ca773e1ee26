//! What the user sees, with other people's text kept from driving the terminal.

use std::io::{IsTerminal, Write};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use donjon_protocol::identity::Identity;
use donjon_protocol::text::Escaped;
use donjon_verifier::{Attested, Proof};
use indicatif::{ProgressBar, ProgressStyle};

/// Escapes all control characters but line ends and tabs.
pub fn harmless(text: &str) -> String {
    let pieces = text.split_inclusive(['\n', '\t']).map(|piece| {
        let body = piece.strip_suffix("\r\n").or(piece.strip_suffix(['\n', '\t'])).unwrap_or(piece);
        format!("{}{}", Escaped(body), &piece[body.len()..])
    });
    pieces.collect()
}

pub fn notice(text: impl AsRef<str>) {
    // There is nowhere left to report a failure of standard error.
    let _ = writeln!(std::io::stderr(), "donjon: {}", harmless(text.as_ref()));
}

pub fn can_ask() -> bool {
    std::io::stdin().is_terminal()
}

/// Fails unless the user says yes.
pub fn confirm(question: &str) -> Result<()> {
    write!(std::io::stderr(), "{} [y/N] ", Escaped(question))?;
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer)?;
    ensure!(["y", "yes"].contains(&&*answer.trim().to_lowercase()), "nothing is deleted");
    Ok(())
}

/// Says what is being waited for once that has taken a while, and again from time to time.
pub fn while_waiting<T>(what: &str, work: impl FnOnce() -> T) -> T {
    while_waiting_for(|| what.into(), work)
}

/// For a wait in which what is waited for changes.
pub fn while_waiting_for<T>(what: impl Fn() -> String + Send, work: impl FnOnce() -> T) -> T {
    let (working, done) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let (since, mut pause) = (Instant::now(), Duration::from_secs(5));
            while done.recv_timeout(pause) == Err(mpsc::RecvTimeoutError::Timeout) {
                notice(format!("waiting for {} ({}s)", what(), since.elapsed().as_secs()));
                pause = Duration::from_secs(10);
            }
        });
        let _working = working;
        work()
    })
}

/// Shows a bar on a terminal once more than a little has been sent.
pub fn progress(what: &'static str) -> impl FnMut(u64, u64) {
    let mut bar = None;
    move |done, total| {
        if total > 4 << 20 {
            let bar = bar.get_or_insert_with(|| {
                let style =
                    ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}");
                ProgressBar::new(total)
                    .with_style(style.expect("the template is valid"))
                    .with_message(what)
            });
            if done < total { bar.set_position(done) } else { bar.finish_and_clear() }
        }
    }
}

pub fn kind_of(attested: &Attested) -> String {
    match &attested.proof {
        Proof::Hardware(verdict) if verdict.is_under_test_root() => "test-root".into(),
        proof => proof.kind().to_string(),
    }
}

pub fn summary(identity: &Identity, evidence: impl std::fmt::Display) -> String {
    format!(
        "{} ({}) on {}, {evidence} evidence",
        identity.kind,
        Escaped(&identity.runtime),
        identity.platform
    )
}

/// Columns that line up.
pub fn table<const N: usize>(rows: &[[String; N]]) -> String {
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..N).map(width).collect();
    let lines = rows.iter().map(|row| {
        let cells = row
            .iter()
            .zip(&widths)
            .map(|(cell, width)| format!("{:width$}", Escaped(cell).to_string()));
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned()
    });
    lines.collect::<Vec<_>>().join("\n")
}
