//! `donjon run`: a program in a fresh enclave, with its standard streams passed through.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};
use donjon_admin::workload::{CodeKind, name_of};
use donjon_host::launcher::{Instance, Launcher, Setup};
use donjon_local_files::At;
use donjon_protocol::identity::Platform;
use donjon_protocol::session::Stream;
use donjon_protocol::text::Escaped;
use donjon_session::record::Trust;
use donjon_session::{Error, Handshake};

use super::call::save_receipt;
use crate::context::Context;
use crate::options::{Give, Launch, Remote};
use crate::output::{Output, keep_apart};
use crate::packing::{self, Bundle, DEFAULT_MEMORY};
use crate::terminal::{self, notice};
use crate::{Usage, place};

#[derive(clap::Args)]
pub struct Run {
    #[command(flatten)]
    launch: Launch,
    #[command(flatten)]
    remote: Remote,
    #[command(flatten)]
    give: Give,
    /// Save a signed receipt here
    #[arg(long, value_name = "OUT")]
    receipt: Option<PathBuf>,
    /// Bring this file back from the working directory when the program has ended
    #[arg(long, value_name = "FILE")]
    fetch: Vec<String>,
    /// A .erl or .beam with main/1, an escript, a release's .tar.gz, a .lua, or a .so with main; then its arguments
    #[arg(value_name = "FILE [ARG]", required = true, trailing_var_arg = true)]
    program: Vec<String>,
}

pub fn run(context: &Context, mut run: Run) -> Result<ExitCode> {
    let code = [PathBuf::from(run.program.remove(0))];
    let mut program = run.give.with_code(&code, run.launch.memory.unwrap_or(DEFAULT_MEMORY))?;
    run.launch.pin_c_modules = run.give.c_modules;
    run.launch.pin_arguments.clone_from(&run.program);
    let fetched = places_for(&run.fetch)?;
    program.fetch = fetched.keys().cloned().collect();
    keep_apart(
        run.receipt.as_deref(),
        code.iter().chain(&run.give.file).chain(&run.give.env_file),
    )?;
    let receipt_file = run.receipt.as_deref().map(Output::open).transpose()?;
    let kind = CodeKind::of(&code[0])?.image();
    let bundle = Bundle::make(context, kind, None, &run.launch, None, Some(&program))?;
    packing::check_release(context, &bundle.packed.identity, &program, &code)?;

    let mut trust = run.remote.trust.over(Trust::default())?;
    let (socket, instance) = match &run.remote.on {
        Some(address) => (Ok(place::launch_on(context, address, &trust, &bundle)?), None),
        None => {
            place::trust_this_host(context, &mut trust)?;
            let launcher = Launcher::new(&context.home)?;
            let instance = Instance::start(
                &launcher,
                Setup::new(&launcher, &bundle.label, &bundle.tree)?,
                None,
            )?;
            (
                instance.connect().map(Into::into).map_err(|it| Error::Lost(it.to_string())),
                Some(instance),
            )
        }
    };
    let outcome = socket.and_then(|socket| {
        let handshake = Handshake::begin(socket, &context.owner_key()?)?;
        let mut session = handshake
            .verify(&trust.expectation(Some(&bundle.packed))?, &context.home.cache("collateral"))?;
        let (mut bar, size) = (terminal::progress("sending the program"), program.size());
        let print = |stream, bytes: &[u8]| match stream {
            Stream::Output => io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()),
            Stream::Errors => io::stderr().write_all(bytes),
        };
        let outcome = donjon_admin::run(
            &mut session,
            &program,
            run.program,
            receipt_file.is_some(),
            |sent| bar(sent, size),
            io::stdin(),
            print,
        )?;
        Ok((outcome, session))
    });
    if let Some(instance) = instance {
        let was_lost = matches!(outcome, Err(Error::Lost(_)));
        instance.kill_after(Duration::from_secs(was_lost.into()));
        if was_lost {
            bail!("the enclave {}", instance.wait().how);
        }
        // Gramine's manifest is cleared away only once the process has been reaped.
        if bundle.packed.identity.platform == Platform::Sgx {
            instance.wait();
        }
    }
    let (outcome, session) = outcome?;
    save_receipt(receipt_file, &session, outcome.receipt)?;
    let mut status = outcome.status;
    for (name, path) in fetched {
        match outcome.files.get(&name) {
            Some(bytes) => std::fs::write(path, bytes).at("write", path)?,
            None => {
                notice(format!("the program left no file {}", Escaped(&name)));
                status = status.max(1);
            }
        }
    }
    Ok(status.into())
}

/// Where each file that is to be fetched goes, by its name inside. It fails before the work is done.
fn places_for(paths: &[String]) -> Result<BTreeMap<String, &Path>> {
    let mut places = BTreeMap::new();
    for path in paths.iter().map(Path::new) {
        if !path.exists() || path.is_dir() {
            Output::open(path)?;
        }
        if places.insert(name_of(path), path).is_some_and(|other| other != path) {
            bail!(Usage(format!("two files to fetch are named {}", Escaped(&name_of(path)))));
        }
    }
    Ok(places)
}
