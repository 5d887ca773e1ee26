//! Starts and stops a named enclave wherever its record says that it lives.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::{ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail, ensure};
use donjon_admin::{Enclave, Opening};
use donjon_host::launcher::HostKey;
use donjon_host::platforms::KVM_VARIABLE;
use donjon_host::standalone::{LABEL, SEALED};
use donjon_local_files::At;
use donjon_protocol::control::Phase;
use donjon_protocol::crypto::{PublicKey, Secret};
use donjon_protocol::encoding::Stored;
use donjon_protocol::fault::{Fault, FaultKind};
use donjon_protocol::hosting::{EnclaveStatus, Task};
use donjon_protocol::identity::Name;
use donjon_session::host_client::HostClient;
use donjon_session::record::{Location, Packed, Record, Trust};
use donjon_session::{Address, Error, Session};

use crate::Owner;
use crate::packing::{Bundle, boots_from_disk};

/// What the process behind a local `start` prints once it listens.
pub const READY: &str = "ready";

/// The owner's environment may hold secrets, so a process of the host's gets next to none of it.
pub fn host_process(program: impl AsRef<OsStr>, home: &Path) -> Command {
    let kept = ["PATH", KVM_VARIABLE].map(|it| Some((it, std::env::var_os(it)?)));
    let mut command = Command::new(program);
    command.env_clear().envs(kept.into_iter().flatten()).env("DONJON_HOME", home).current_dir("/");
    command
}

/// Simulated evidence from this machine's own launcher is accepted without `--trust-simulated`.
pub fn trust_this_host(owner: &Owner, trust: &mut Trust) -> Result<()> {
    trust.simulated_host = Some(HostKey::load_or_make(&owner.home)?.public());
    Ok(())
}

/// The keys of which a host must show one before it gets an order. A VM on hardware that is its own host has
/// no lasting one.
pub fn expected_hosts(trust: &Trust, packed: Option<&Packed>) -> Result<Vec<PublicKey>> {
    let has_none = packed.is_some_and(|it| it.evidence.is_hardware() && boots_from_disk(it));
    let Some(host) = trust.simulated_host.filter(|_| !has_none) else { return Ok(Vec::new()) };
    Ok([&[host], trust.expectation(None)?.policy.simulated_hosts()].concat())
}

pub fn of_system_store(name: &Name) -> Location {
    Location::Connected(donjon_local_files::system_socket(name).display().to_string())
}

pub fn launch(owner: &Owner, name: &Name, record: &Record, bundle: &Bundle) -> Result<()> {
    match &record.place {
        Location::Local { .. } if runs_here(owner, name) => Ok(()),
        Location::Local { listen } => {
            let options = Vec::from_iter(listen.iter().flat_map(|it| ["--listen", it]));
            reside(owner, name, bundle, &options).map(drop)
        }
        Location::Served(address) => launch_on(owner, address, &record.trust, bundle).map(drop),
        place if *place == of_system_store(name) => bail!(
            "`{name}` is this machine's system store; `donjon system install --name {name}` starts it"
        ),
        _ if boots_from_disk(&bundle.packed) => bail!(
            "`{name}` boots from a disk; start or reset its VM, and then run `donjon connect`"
        ),
        Location::Connected(_) | Location::Unknown => bail!(
            "`{name}` is started on its host, with `donjon launch BUNDLE`; \
             to run it on a server instead, give --on"
        ),
    }
}

/// A core that runs without its workload. It ends when this is dropped, or this process ends.
pub struct CoreAlone {
    _lifeline: OwnedFd,
}

/// The enclave must be stopped.
pub fn launch_core(
    owner: &Owner,
    name: &Name,
    record: &Record,
    bundle: &Bundle,
) -> Result<CoreAlone> {
    let lifeline = match &record.place {
        Location::Local { .. } => reside(owner, name, bundle, &["--core-alone"]).map(OwnedFd::from),
        Location::Served(address) => {
            let task = Task::LaunchCore(bundle.label.digest());
            order_with_bundle(owner, address, &record.trust, bundle, task)
                .map(|host_client| host_client.into_socket().into())
        }
        Location::Connected(_) | Location::Unknown => {
            bail!("`{name}` is started by its host, which cannot boot its core alone")
        }
    };
    Ok(CoreAlone { _lifeline: lifeline? })
}

/// Whether it is stopped in a place where this machine can start it.
pub fn is_stopped(owner: &Owner, name: &Name, record: &Record) -> Result<bool> {
    match &record.place {
        _ if record.token.is_some() => Ok(false),
        Location::Local { .. } => Ok(!runs_here(owner, name)),
        Location::Served(address) => {
            let host_client = owner.host_client(&Address::Remote(address.clone()))?;
            Ok(host_client.inspect(&owner.owner_key()?, name)?.phase == Phase::Stopped)
        }
        Location::Connected(_) | Location::Unknown => Ok(false),
    }
}

/// Gives `work` a session with a stopped enclave, whose workload does not run meanwhile. One that
/// turns out to be running is used as it is.
pub fn with_core_alone<T>(
    owner: &Owner,
    name: &Name,
    work: impl FnOnce(&mut Enclave, Session) -> Result<T>,
) -> Result<T> {
    let _turn = owner.turn(name)?;
    let mut enclave = owner.enclave(name)?;
    let record = enclave.record.clone();
    if !is_stopped(owner, name, &record)? {
        let session =
            enclave.open(Opening::Never).map_err(|it| explain(name, &record, it.into()))?;
        return work(&mut enclave, session);
    }
    ensure!(
        !enclave.has_image_of_0_1_0()?,
        "`{name}` is stopped, and its Donjon is too old to boot the core alone; start it first"
    );
    let packed = record.packed.as_ref().with_context(|| {
        format!("`{name}` is stopped, and was packed on another machine; do this there")
    })?;
    let bundle = Bundle::again(owner, name, packed)?;
    let _core = launch_core(owner, name, &record, &bundle)
        .with_context(|| format!("`{name}` is stopped, and its core does not boot alone"))?;
    let opened = enclave.open(Opening::Routine).map_err(Into::into);
    let result = opened.and_then(|session| work(&mut enclave, session));
    let stopped = stop(owner, name, &record);
    result.and_then(|result| stopped.map(|()| result))
}

/// Adds to an error that the enclave must be running, where its host cannot boot the core alone.
pub fn explain(name: &Name, record: &Record, error: anyhow::Error) -> anyhow::Error {
    match (error.downcast_ref(), &record.place) {
        (Some(Error::Unreachable { .. }), Location::Connected(_)) => error
            .context(format!("`{name}` is started by its host, so it must be running for this")),
        _ => error,
    }
}

/// Stops it wherever it runs. Fails if the workload had to be killed, or not all was stored.
pub fn stop(owner: &Owner, name: &Name, record: &Record) -> Result<()> {
    match record.place {
        Location::Local { .. } | Location::Unknown => Ok(stop_and_check(owner, name)??),
        _ => order(owner, name, record, Task::Stop(name.clone())),
    }
}

pub fn launch_on(
    owner: &Owner,
    address: &str,
    trust: &Trust,
    bundle: &Bundle,
) -> Result<TcpStream> {
    let task = Task::Launch(bundle.label.digest());
    Ok(order_with_bundle(owner, address, trust, bundle, task)?.into_socket())
}

pub fn order_with_bundle(
    owner: &Owner,
    address: &str,
    trust: &Trust,
    bundle: &Bundle,
    task: Task,
) -> Result<HostClient> {
    let (host_client, key) = (owner.host_client(&Address::parse(address))?, owner.owner_key()?);
    let (label, file) = (bundle.label.to_stored(), || bundle.to_temporary_file(owner));
    let progress = owner.console.progress("sending the runtime");
    let hosts = expected_hosts(trust, Some(&bundle.packed))?;
    host_client.order_with_bundle(&key, &hosts, task, &label, file, progress)
}

/// Starts this machine's launcher for the enclave, and gives the pipe from it.
fn reside(owner: &Owner, name: &Name, bundle: &Bundle, options: &[&str]) -> Result<ChildStdout> {
    // A command that was killed may have left the last launcher on its way out.
    stop_here(owner, name)?;
    let folder = owner.home.enclave(name);
    donjon_local_files::save(&folder.join(LABEL), &bundle.label)?;
    let log = folder.join("launcher.log");
    let mut command =
        host_process(owner.launcher.canonicalize().at("find", &owner.launcher)?, owner.home.path());
    command.args(["reside", name.as_str()]).args(options);
    // If this command is killed, the next one still waits until the launcher listens.
    let turn = owner.turn(name)?;
    command
        .stdin(turn.descriptor()?)
        .stdout(Stdio::piped())
        .stderr(File::create(&log).at("write", &log)?);

    let (mut child, mut first_word) = (command.spawn()?, String::new());
    let mut output = child.stdout.take().expect("it is piped");
    output.by_ref().take(READY.len() as u64).read_to_string(&mut first_word)?;
    if first_word != READY {
        child.wait()?;
    }
    let said = std::fs::read_to_string(&log).at("read", &log)?.replace("donjon: ", "");
    ensure!(first_word == READY, "{}", said.trim());
    said.lines().for_each(|it| owner.notice(it));
    Ok(output)
}

/// The launcher's own socket takes any key, so this asks for no passphrase.
pub fn status_here(owner: &Owner, name: &Name) -> Option<EnclaveStatus> {
    let host_client = HostClient::connect(&Address::Local(owner.home.enclave(name))).ok()?;
    host_client.inspect(&Secret::random(), name).ok()
}

/// Whether it has a launcher that has not been told to stop.
pub fn runs_here(owner: &Owner, name: &Name) -> bool {
    status_here(owner, name).is_some_and(|standing| standing.phase != Phase::Stopped)
}

/// For a command that goes on even if the enclave could not store its last changes.
pub fn stop_here(owner: &Owner, name: &Name) -> Result<()> {
    stop_and_check(owner, name)?.unwrap_or_else(|lost| owner.notice(lost.to_string()));
    Ok(())
}

/// Returns once the launcher, if there was one, has let go of the sealed folder. The inner result
/// says whether all was stored.
pub fn stop_and_check(owner: &Owner, name: &Name) -> Result<donjon_session::Result<()>> {
    let folder = owner.home.enclave(name);
    let stop = |host_client: HostClient| {
        host_client.command(&Secret::random(), &[], Task::Stop(name.clone()))
    };
    let mut stored = Ok(());
    let ordered = || HostClient::connect(&Address::Local(folder.clone())).and_then(stop);
    let lost = match while_stopping(owner, name, ordered) {
        // It has gone, or is going.
        Ok(()) | Err(Error::Unreachable { .. }) => None,
        Err(error @ Error::Lost(_)) => Some(error),
        Err(error @ Error::Host(Fault { kind: FaultKind::Host, .. })) => {
            stored = Err(error);
            None
        }
        Err(error) => return Err(error.into()),
    };
    let deadline = Instant::now() + Duration::from_secs(10);
    let is_held = || File::open(folder.join(SEALED)).is_ok_and(|sealed| sealed.try_lock().is_err());
    while (is_held() || HostClient::connect(&Address::Local(folder.clone())).is_ok())
        && Instant::now() < deadline
    {
        std::thread::sleep(Duration::from_millis(2));
    }
    lost.filter(|_| is_held()).map_or(Ok(stored), |error| Err(error.into()))
}

/// Sends `Stop` or `Remove` to the host of an enclave that runs elsewhere.
pub fn order(owner: &Owner, name: &Name, record: &Record, task: Task) -> Result<()> {
    let enclave = owner.enclave_with(name, record.clone())?;
    if !enclave.is_owned() {
        bail!(Error::Untrusted(format!("only the owner of `{name}` may stop it")));
    }
    let host_client = owner.host_client(&record.address(&owner.home, name)?)?;
    let hosts = expected_hosts(&record.trust, record.packed.as_ref())?;
    Ok(while_stopping(owner, name, || host_client.command(enclave.key(), &hosts, task))?)
}

/// No time limit applies here: the host knows how long the workload may take.
pub(crate) fn while_stopping<T>(owner: &Owner, name: &Name, work: impl FnOnce() -> T) -> T {
    owner.while_waiting(&format!("{name} to stop"), work)
}
