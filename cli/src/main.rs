//! The `donjon` command.

#![forbid(unsafe_code)]
#![deny(clippy::print_stderr, clippy::print_stdout)]

mod arguments;
mod cluster;
mod commands;
mod context;
mod images;
mod loading;
mod options;
mod output;
mod packing;
mod place;
mod report;
mod terminal;

use std::process::ExitCode;

use clap::Parser;

/// A mistake in the command line that its parser cannot see.
#[derive(Debug)]
pub struct Usage(pub String);

impl std::fmt::Display for Usage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Usage {}

fn main() -> ExitCode {
    donjon_host::jail::enter_if_asked();
    commands::dispatch(arguments::Cli::parse()).unwrap_or_else(|error| {
        // Whoever closed the pipe has read all that they wanted.
        if error
            .downcast_ref::<std::io::Error>()
            .is_some_and(|it| it.kind() == std::io::ErrorKind::BrokenPipe)
        {
            return ExitCode::from(141);
        }
        terminal::notice(format!("{error:#}"));
        ExitCode::from(match error.downcast_ref::<donjon_session::Error>() {
            Some(error) if error.is_refusal() => 3,
            _ if error.is::<Usage>() => 2,
            _ => 1,
        })
    })
}
