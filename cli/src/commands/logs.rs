//! `donjon logs`: what a workload has printed.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use donjon_owner::status::format_time;
use donjon_owner::{place, status};
use donjon_protocol::control::Phase;
use donjon_protocol::identity::Name;
use donjon_protocol::log::{Filter, LogEntry};
use donjon_protocol::session::LogView;
use donjon_session::{Error, Session};
use serde_json::json;

use crate::context::Context;
use crate::terminal::{self, notice};

#[derive(clap::Args)]
pub struct LogsArgs {
    /// The enclave
    name: Name,
    /// Keep printing, across restarts
    #[arg(long, short)]
    follow: bool,
    /// Only from this long ago, such as 10m, or from a time such as 2026-01-31T12:00:00Z
    #[arg(long, value_name = "TIME", value_parser = since)]
    since: Option<u64>,
    /// Only the last N lines
    #[arg(long, short = 'n', value_name = "N")]
    tail: Option<u64>,
    /// Begin each line with its time, by the host's clock
    #[arg(long, short)]
    timestamps: bool,
    /// Print the last erl_crash.dump instead
    #[arg(long, conflicts_with_all = ["follow", "since", "tail", "timestamps"])]
    crash: bool,
}

/// In microseconds of Unix time.
fn since(text: &str) -> std::result::Result<u64, &'static str> {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let time = match (humantime::parse_duration(text), text.parse::<jiff::Timestamp>()) {
        (Ok(ago), _) => now.saturating_sub(ago),
        (_, Ok(time)) => Duration::try_from(time.as_duration()).unwrap_or_default(),
        _ => {
            return Err(
                "write how long ago, such as 10m, or a time with its zone, such as 2026-01-31T12:00:00Z",
            );
        }
    };
    Ok(time.as_micros() as u64)
}

impl LogsArgs {
    pub fn run(self, context: &Context) -> Result<()> {
        let mut printer = LogPrinter {
            out: BufWriter::new(io::stdout()),
            is_terminal: io::stdout().is_terminal(),
            is_json: context.json,
            shows_times: self.timestamps,
            follows: self.follow,
            is_within_line: false,
            filter: Filter { since: self.since.unwrap_or(0), tail: self.tail },
        };
        let is_stopped =
            status::host_status(context, &self.name).is_ok_and(|it| it.phase == Phase::Stopped);
        if is_stopped {
            printer.follows = false;
            return place::with_core_alone(context, &self.name, |_, session| {
                self.print(session, &mut printer)
            });
        }
        loop {
            match self.print(context.open(&self.name)?.1, &mut printer) {
                Err(error)
                    if self.follow && error.downcast_ref().is_some_and(Error::is_interruption) =>
                {
                    notice(error.to_string())
                }
                other => return other,
            }
        }
    }

    fn print(&self, mut session: Session, printer: &mut LogPrinter) -> Result<()> {
        if self.since.is_some() || self.tail.is_some() || self.timestamps {
            session.require_operations("times in its log")?;
        }
        if self.crash {
            session.logs(LogView::Crash, |bytes| {
                printer.print(&LogEntry { time: 0, bytes: bytes.to_vec().into() })
            })?;
        } else {
            let printed =
                session.read_log(printer.filter, printer.follows, |entry| printer.print(entry))?;
            // A reader that has closed its pipe has seen enough.
            if printed.as_ref().is_err_and(|it| it.kind() == io::ErrorKind::BrokenPipe) {
                return Ok(());
            }
            printed?;
        }
        match printer.out.flush() {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            flushed => Ok(flushed?),
        }
    }
}

struct LogPrinter {
    out: BufWriter<io::Stdout>,
    is_terminal: bool,
    is_json: bool,
    shows_times: bool,
    follows: bool,
    is_within_line: bool,
    /// Selects the entries that have not been printed yet.
    filter: Filter,
}

impl LogPrinter {
    fn print(&mut self, LogEntry { time, bytes }: &LogEntry) -> io::Result<()> {
        self.filter = Filter { since: time + 1, tail: None };
        let time = (*time > 0).then(|| format_time(*time));
        if self.is_json {
            writeln!(
                self.out,
                "{}",
                json!({ "text": String::from_utf8_lossy(bytes), "time": time })
            )?;
        }
        for line in bytes.split_inclusive(|byte| *byte == b'\n').filter(|_| !self.is_json) {
            if !std::mem::replace(&mut self.is_within_line, !line.ends_with(b"\n"))
                && self.shows_times
            {
                write!(self.out, "{} ", time.as_deref().unwrap_or("-"))?;
            }
            match self.is_terminal {
                true => self
                    .out
                    .write_all(terminal::harmless(&String::from_utf8_lossy(line)).as_bytes())?,
                false => self.out.write_all(line)?,
            }
        }
        if self.follows { self.out.flush() } else { Ok(()) }
    }
}
