//! Giving an enclave work: `run`, `deploy`, `call` and `logs`.

use std::collections::BTreeMap;
use std::io::{self, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use donjon_client::document::{Body, Document};
use donjon_client::record::{Place, Trust};
use donjon_client::workload::{CodeKind, Workload, name_of};
use donjon_client::{Enclave, Error, Handshake, Opening, Session, json, local_token};
use donjon_home::At;
use donjon_host::launcher::{Instance, Launcher, Setup};
use donjon_protocol::identity::{Identity, Name};
use donjon_protocol::receipt::Receipt;
use donjon_protocol::session::{LogView, MAX_VALUE, Stream};
use donjon_protocol::text::Escaped;
use donjon_protocol::value::Value;

use crate::arguments::{Call, Run};
use crate::context::{Context, Output};
use crate::options::Give;
use crate::packing::{self, Bundle, DEFAULT_MEMORY};
use crate::terminal::{self, notice};
use crate::{Usage, place};

pub fn run(context: &Context, mut run: Run) -> Result<ExitCode> {
    let code = [PathBuf::from(run.program.remove(0))];
    let mut program = run.give.with_code(&code, run.launch.memory.unwrap_or(DEFAULT_MEMORY))?;
    run.launch.pin_c_modules = run.give.c_modules;
    let fetched = places_for(&run.fetch)?;
    program.fetch = fetched.keys().cloned().collect();
    let receipt_file = run.receipt.as_deref().map(Output::open).transpose()?;
    let kind = CodeKind::of(&code[0])?.image();
    let bundle = Bundle::make(context, kind, None, &run.launch, None, Some(&program))?;
    check_release(context, &bundle.packed.identity, &program, &code)?;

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
        let outcome = session.run(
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
        if bundle.packed.identity.platform == donjon_protocol::identity::Platform::Sgx {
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

fn save_receipt(file: Option<Output>, session: &Session, receipt: Option<Receipt>) -> Result<()> {
    let Some((file, receipt)) = file.zip(receipt) else { return Ok(()) };
    file.write(
        &Document { evidence: session.evidence().clone(), body: Body::Receipt(receipt) }.to_json(),
    )
}

fn check_release(
    context: &Context,
    identity: &Identity,
    workload: &Workload,
    code: &[PathBuf],
) -> Result<()> {
    let tarball =
        code.iter().find(|path| CodeKind::of(path).is_ok_and(|it| it == CodeKind::Release));
    let Some((release, tarball)) = workload.release.as_ref().zip(tarball) else { return Ok(()) };
    if release.has_shell_hook {
        notice(
            "the release's env.sh is not run, for an enclave has no shell; set its variables with --env",
        );
    }
    packing::check_runtime(context, identity, release, tarball)
}

pub fn deploy(context: &Context, name: &Name, give: &Give, code: &[PathBuf]) -> Result<()> {
    let mut enclave = context.enclave(name)?;
    let session = enclave.open(Opening::Never)?;
    deploy_into(context, &mut enclave, session, give, code)?;
    notice(format!("deployed to {name}"));
    Ok(())
}

pub fn deploy_into(
    context: &Context,
    enclave: &mut Enclave,
    session: Session,
    give: &Give,
    code: &[PathBuf],
) -> Result<Session> {
    for path in code {
        crate::loading::check_kind(path, session.attested().identity.kind)?;
        if CodeKind::of(path)? == CodeKind::Escript {
            bail!(
                "{} is an escript, which is for `donjon run`; deploy a module or a release",
                path.display()
            );
        }
    }
    let identity = &session.attested().identity;
    let workload = give.with_code(code, identity.limits.memory)?;
    check_release(context, identity, &workload, code)?;
    let (mut bar, size) = (terminal::progress("deploying"), workload.size());
    let deployed = enclave.deploy(session, &workload, |sent| bar(sent, size));
    let mut session = deployed.inspect_err(|error| show_why_it_ended(enclave, error))?;
    if let Place::Local { .. } = enclave.record.place {
        local_token::extend(&context.home, enclave, &mut session, &workload)?;
    }
    Ok(session)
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
            "the log of {} ends:\n{}",
            enclave.name,
            lines[lines.len().saturating_sub(15)..].join("\n")
        ));
    }
}

pub fn parse_arguments(arguments: &[String]) -> Result<Vec<Value>> {
    let parse = |(index, argument): (usize, &String)| {
        let mut text = argument.clone();
        if argument == "-" {
            text.clear();
            io::stdin().take(2 * MAX_VALUE as u64).read_to_string(&mut text)?;
        }
        json::parse(&text).map_err(|error| {
            let hint = "a string needs quotes that the shell keeps, as in '\"text\"'";
            anyhow!(Usage(format!("argument {} is not JSON ({error}); {hint}", index + 1)))
        })
    };
    arguments.iter().enumerate().map(parse).collect()
}

pub fn call(context: &Context, call: Call) -> Result<()> {
    let arguments = parse_arguments(&call.arguments)?;
    let receipt_file = call.receipt.as_deref().map(Output::open).transpose()?;
    let mut enclave = context.enclave(&call.name)?;
    let mut session = enclave.open(Opening::Never)?;
    let (result, receipt) = session.call(&call.function, arguments, receipt_file.is_some())?;
    // The call has been made, and its result must not be lost to an enclave that has just exited.
    let remembered = enclave.remember(&mut session, false).map(drop);
    save_receipt(receipt_file, &session, receipt)?;
    writeln!(io::stdout(), "{}", json::print(&if call.exact { result } else { result.plain() }))?;
    Ok(remembered.or_else(|error| if error.is_interruption() { Ok(()) } else { Err(error) })?)
}

pub fn logs(context: &Context, name: &Name, follow: bool, crash: bool) -> Result<()> {
    let view = match (follow, crash) {
        (_, true) => LogView::Crash,
        (true, _) => LogView::Follow,
        _ => LogView::Kept,
    };
    let (mut enclave, mut out) = (context.enclave(name)?, io::stdout());
    let mut shown = Vec::new();
    loop {
        let mut is_backlog = true;
        let printed = enclave.open(Opening::Never)?.logs(view, |bytes| {
            let fresh = if std::mem::take(&mut is_backlog) { after(bytes, &shown) } else { bytes };
            shown.extend_from_slice(fresh);
            shown.drain(..shown.len().saturating_sub(4096));
            let text = String::from_utf8_lossy(fresh);
            match () {
                () if context.json => writeln!(out, "{}", serde_json::json!({ "text": text })),
                () if out.is_terminal() => out.write_all(terminal::harmless(&text).as_bytes()),
                () => out.write_all(fresh),
            }?;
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
