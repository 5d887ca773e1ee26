//! `donjon exec`: a program beside the workload, at a terminal if the user is at one.

use std::io::{self, IsTerminal, Write};
use std::process::{Command, ExitCode};

use anyhow::{Context as _, Result};
use donjon_admin::Opening;
use donjon_protocol::exec::{Exec, Terminal, WindowSize};
use donjon_protocol::identity::Name;
use donjon_protocol::session::Stream;
use donjon_session::exec::RemoteTerminal;
use rustix::termios::{self, OptionalActions, Termios};
use signal_hook::consts::{SIGHUP, SIGTERM, SIGWINCH};

use crate::context::Context;

pub fn exec(context: &Context, name: &Name, words: Vec<String>) -> Result<ExitCode> {
    let (mut enclave, session) = context.open(name)?;
    // A terminal would change the bytes of a pipe.
    let is_at_terminal = io::stdin().is_terminal() && io::stdout().is_terminal();
    let terminal = is_at_terminal.then(describe_terminal).transpose()?;
    let (mut program, input) = session.exec(Exec::Program(words, terminal))?;
    let raw = is_at_terminal.then(|| RawMode::enter(input.remote())).transpose()?;
    std::thread::spawn(move || input.pass_on(io::stdin()));
    while let Some((stream, bytes)) = program.next_output()? {
        match stream {
            Stream::Output => io::stdout().write_all(&bytes).and_then(|()| io::stdout().flush())?,
            Stream::Errors => io::stderr().write_all(&bytes)?,
        }
    }
    let status = program.status().context("the program gave no status")?;
    drop((program, raw));
    // Opening a session records how far the state has come, against rollbacks. It may fail, since
    // the program may have stopped the enclave.
    let _ = enclave.open(Opening::Never);
    Ok(status.into())
}

fn describe_terminal() -> io::Result<Terminal> {
    let kind = std::env::var("TERM").unwrap_or("dumb".into());
    // ncurses takes a whole entry in this form as the value of TERMINFO.
    let dumped = Command::new("infocmp").args(["-0", "-q", "-Q2", "--", &kind]).output().ok();
    let description = dumped.and_then(|it| {
        let text = String::from_utf8(it.stdout).ok()?;
        Some(text.lines().find(|line| line.starts_with("b64:"))?.into())
    });
    Ok(Terminal { kind, size: window_size()?, description })
}

fn window_size() -> io::Result<WindowSize> {
    let size = termios::tcgetwinsize(io::stdout())?;
    Ok(WindowSize { rows: size.ws_row, columns: size.ws_col })
}

/// Has the terminal pass on each key as it is typed. It restores the terminal's settings when
/// dropped.
struct RawMode(Termios);

impl RawMode {
    fn enter(remote: RemoteTerminal) -> io::Result<Self> {
        let earlier = termios::tcgetattr(io::stdin())?;
        let (mut raw, at_signal) = (earlier.clone(), Self(earlier.clone()));
        let mut signals = signal_hook::iterator::Signals::new([SIGWINCH, SIGHUP, SIGTERM])?;
        std::thread::spawn(move || {
            for signal in signals.forever() {
                if signal != SIGWINCH {
                    drop(at_signal);
                    std::process::exit(128 + signal);
                }
                let _ = window_size().and_then(|size| remote.resize(size));
            }
        });
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Drain, &raw)?;
        Ok(Self(earlier))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        // It fails only if the terminal has gone.
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Drain, &self.0);
    }
}
