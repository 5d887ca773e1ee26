//! The command line's own description, for shells and for `man`.

use std::io::Write;
use std::path::Path;

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;
use donjon_home::At;

use crate::arguments::Cli;

pub fn completions(shell: Shell) -> Result<()> {
    // The generator panics if it cannot write, as to a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "donjon", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}

pub fn man(folder: &Path) -> Result<()> {
    Ok(clap_mangen::generate_to(Cli::command(), folder).at("write pages in", folder)?)
}
