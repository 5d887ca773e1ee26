//! The command line's own description, for shells and for `man`.

use std::io::Write;
use std::path::Path;

use anyhow::Result;
use clap::{Command, CommandFactory};
use clap_complete::Shell;
use donjon_local_files::At;

use crate::arguments::Cli;

pub fn completions(shell: Shell) -> Result<()> {
    // The generator panics if it cannot write, as to a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "donjon", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}

pub fn man(folder: &Path) -> Result<()> {
    let mut donjon = Cli::command().disable_help_subcommand(true);
    donjon.build();
    let source = concat!("donjon ", env!("CARGO_PKG_VERSION"));
    for command in shown(&donjon) {
        let page = clap_mangen::Man::new(command.clone()).source(source);
        page.generate_to(folder).at("write pages in", folder)?;
    }
    Ok(())
}

/// The command, and all beneath it that are not hidden.
fn shown(command: &Command) -> Vec<&Command> {
    let beneath = command.get_subcommands().filter(|it| !it.is_hide_set());
    beneath.flat_map(shown).chain([command]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_argument_is_explained() {
        for command in shown(&Cli::command()) {
            for argument in command.get_arguments().filter(|it| !it.is_hide_set()) {
                assert!(argument.get_help().is_some(), "{command}: {}", argument.get_id());
            }
        }
    }
}
