//! The `donjon` command.

#![forbid(unsafe_code)]
#![deny(clippy::print_stderr, clippy::print_stdout)]

mod arguments;
mod commands;
mod context;
mod options;
mod output;
mod report;
mod terminal;

use std::process::ExitCode;

use clap::Parser;
use donjon_owner::UsageError;

fn main() -> ExitCode {
    donjon_launcher::jail::enter_if_asked();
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
            _ if error.is::<UsageError>() => 2,
            _ => 1,
        })
    })
}
