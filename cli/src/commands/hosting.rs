//! The host's commands: `launch`, `serve`, and the process behind a local `start`.

use std::fs::File;
use std::io::Write;
use std::net::TcpListener;
use std::path::Path;
use std::sync::mpsc;

use anyhow::{Context as _, Result};
use donjon_home::At;
use donjon_host::bundle::{self, Label};
use donjon_host::launcher::Launcher;
use donjon_host::resident::{LABEL, Resident};
use donjon_host::server::{Rules, Server};
use donjon_protocol::identity::Name;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::arguments::Serve;
use crate::context::Context;
use crate::place::READY;
use crate::terminal::{self, notice};

fn bind(address: &str) -> Result<TcpListener> {
    TcpListener::bind(address)
        .with_context(|| format!("cannot listen on {address} (write it as HOST:PORT)"))
}

/// A channel on which a signal to end arrives.
fn endings() -> Result<(mpsc::Sender<()>, mpsc::Receiver<()>)> {
    let mut signals = signal_hook::iterator::Signals::new([SIGHUP, SIGINT, SIGTERM])?;
    let (sender, receiver) = mpsc::channel();
    let on_signal = sender.clone();
    std::thread::spawn(move || signals.forever().try_for_each(|_| on_signal.send(())));
    Ok((sender, receiver))
}

pub fn launch(context: &Context, path: &Path, address: &str) -> Result<()> {
    let (launcher, listener, (end, ended)) =
        (Launcher::new(&context.home)?, bind(address)?, endings()?);
    let read = bundle::read(&launcher.trees, File::open(path).at("read", path)?);
    let (label, tree) = read.with_context(|| path.display().to_string())?;
    if tree.digest != label.identity.tree {
        notice("the bundle's files are not those that were packed, so its owner will refuse it");
    }
    let summary =
        terminal::summary(&label.identity, terminal::evidence_kind(label.signed.is_some()));
    let name = label.identity.name.as_ref().map(Name::to_string).unwrap_or_default();
    let address = listener.local_addr()?;
    let resident = Resident::start(&launcher, label, tree, Some(listener), end)?;
    notice(format!(
        "{name} listens on {address}: {summary}; this host is {}",
        launcher.key.public()
    ));
    ended.recv()?;
    resident.stop();
    Ok(())
}

pub fn reside(context: &Context, name: &Name, address: Option<&str>) -> Result<()> {
    rustix::process::setsid()?;
    let (launcher, listener, (end, ended)) =
        (Launcher::new(&context.home)?, address.map(bind).transpose()?, endings()?);
    let label: Label =
        donjon_home::load(&context.home.enclave(name).join(LABEL))?.context("it has no label")?;
    let tree = launcher.trees.get(label.identity.tree).context("its files have left the cache")?;
    let resident = Resident::start(&launcher, label, tree, listener, end)?;
    // If `start` was interrupted, the enclave is better kept than lost.
    let _ = writeln!(std::io::stdout(), "{READY}");
    ended.recv()?;
    resident.stop();
    Ok(())
}

pub fn serve(context: &Context, serve: Serve) -> Result<()> {
    let (launcher, listener, (_, ended)) =
        (Launcher::new(&context.home)?, bind(&serve.listen)?, endings()?);
    let metrics = serve.metrics.as_deref().map(bind).transpose()?;
    let rules = Rules {
        users: serve.users,
        enclaves: serve.max_enclaves,
        memory: serve.max_memory,
        disk: serve.max_disk,
        time: serve.max_time,
        listen: serve.allow_listen,
        connect: serve.allow_connect,
    };
    let (address, host) = (listener.local_addr()?, launcher.key.public());
    let server = Server::start(launcher, rules, listener)?;
    metrics.map_or(Ok(()), |listener| server.serve_metrics(listener))?;
    notice(format!("the server listens on {address}; its key for simulated evidence is {host}"));
    ended.recv()?;
    server.shut_down();
    Ok(())
}
