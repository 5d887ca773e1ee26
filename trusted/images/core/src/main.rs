//! The core as a program of its own, for a platform that can start programs.
//!
//! The launcher starts it twice. One process is the core, which holds the sessions, keys and
//! store. The other is [`init`], the first process of the workload's sandbox, which holds none.

#![forbid(unsafe_code)]

mod container;
mod init;
mod interpreter;
mod supervisor;

use std::process::ExitCode;

use donjon_beam_driver::Beam;
use donjon_protocol::identity::{IDENTITY_VARIABLE, Identity, Kind};

use crate::supervisor::{CONTAINERS, SUPERVISOR};

static BEAM: Beam = Beam::new(&SUPERVISOR);

fn main() -> ExitCode {
    let Err(error) = play_role() else { return ExitCode::SUCCESS };
    eprintln!("donjon: {error}");
    ExitCode::FAILURE
}

fn play_role() -> std::io::Result<()> {
    match std::env::args().nth(1).as_deref() {
        Some("init") => init::serve(identity()?),
        Some(init::emulator::ROLE) => Err(init::emulator::start()),
        Some(init::helper::ROLE) => init::helper::run(),
        Some(container::monitor::ROLE) => container::monitor::run(),
        _ => {
            let image = match identity()?.kind {
                Kind::Beam => BEAM.image(),
                Kind::Container => CONTAINERS.image(),
                _ => SUPERVISOR.image(),
            };
            donjon_core::main(&image.with_sandbox(&SUPERVISOR));
            loop {
                std::thread::park();
            }
        }
    }
}

fn identity() -> std::io::Result<Identity> {
    let text = std::env::var(IDENTITY_VARIABLE).map_err(std::io::Error::other)?;
    Identity::from_hex(&text).map_err(std::io::Error::other)
}
