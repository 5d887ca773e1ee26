//! `donjon serve`: a host for many owners, each of whom brings a bundle that may be hostile.

mod account;
mod metrics;
mod rules;
mod runs;
mod uploads;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use donjon_home::At;
use donjon_protocol::control::Phase;
use donjon_protocol::crypto::{Digest, PublicKey};
use donjon_protocol::encoding::{Bytes, Stored};
use donjon_protocol::fault::Fault;
use donjon_protocol::identity::{Identity, Name};
use donjon_protocol::lobby::{Response, Standing, Task};
use parking_lot::{Mutex, RwLock};

pub use rules::{Rules, parse_users};

use self::account::Account;
use crate::bundle::{Label, MAX_LABEL, Tree};
use crate::launcher::{Launcher, Reach, Supervisor, Vault};
use crate::lobby::{self, Desk, Timed};
use crate::resident::{LABEL, SEALED};
use crate::{Error, Result, Step};

const UPLOAD_PATIENCE: Duration = Duration::from_secs(900);
/// Stopped ones included.
const MAX_NAMES: usize = 256;

pub struct Server {
    launcher: Launcher,
    host: PublicKey,
    rules: Rules,
    accounts: Mutex<BTreeMap<PublicKey, Arc<Account>>>,
    /// Who may listen on each port. All enclaves have one uid, so two could share a port.
    listeners: Mutex<BTreeMap<u16, PublicKey>>,
    evicting: RwLock<()>,
    closing: AtomicBool,
    counters: metrics::Counters,
    _lock: File,
    _reserved_name: Option<std::os::fd::OwnedFd>,
}

impl Server {
    /// Brings back the enclaves that were running, and takes connections.
    pub fn start(launcher: Launcher, rules: Rules, listener: TcpListener) -> Result<Arc<Self>> {
        let own_port = listener.local_addr().ok().map(|it| it.port()..=it.port());
        let peers = Reach::Ports(rules.connect.iter().cloned().chain(own_port).collect());
        let launcher = Launcher { is_shared: true, peers, ..launcher };
        let users = rules::read_users(&rules.users)?;
        let folder = launcher.home.users();
        donjon_home::make_folder(&folder)?;
        let lock = File::open(&folder).at("open", &folder)?;
        lock.try_lock()
            .map_err(|_| Error::Unusable("another server is using this DONJON_HOME".into()))?;
        let (accounts, listeners, evicting, closing, counters) = Default::default();
        let host = launcher.key.public();
        let server = Arc::new(Self {
            launcher,
            host,
            rules,
            accounts,
            listeners,
            evicting,
            closing,
            counters,
            _lock: lock,
            _reserved_name: crate::gramine::reserve_quoting_service_name(),
        });
        for user in users {
            let account = server.account(user)?;
            let (server, names) = (server.clone(), account.enclaves()?);
            if names.is_empty() {
                continue;
            }
            // Each user's apart, so that a bundle that is slow to start holds up nobody else.
            account.resuming.store(true, Relaxed);
            crate::spawn("resume", move || {
                for name in names {
                    if let Err(error) = server.resume(user, &account, &name) {
                        eprintln!("donjon: cannot resume {name} of {user}: {error}");
                    }
                }
                account.resuming.store(false, Relaxed);
            })?;
        }
        lobby::serve(listener.into(), server.clone())?;
        Ok(server)
    }

    /// Ends every enclave in good order. The named ones come back with the next server.
    pub fn shut_down(&self) {
        self.closing.store(true, Relaxed);
        let accounts = self.accounts.lock().clone();
        std::thread::scope(|scope| {
            for account in accounts.values() {
                let running = std::mem::take(&mut *account.running.lock());
                for run in running.runs.into_iter().chain(running.spare) {
                    scope.spawn(move || {
                        run.instance.abort(Fault::host("the server is shutting down"))
                    });
                }
                running
                    .named
                    .into_values()
                    .for_each(|named| drop(scope.spawn(move || named.stop())));
            }
        });
    }

    fn account(&self, user: PublicKey) -> Result<Arc<Account>> {
        let mut accounts = self.accounts.lock();
        if let Some(account) = accounts.get(&user) {
            return Ok(account.clone());
        }
        let account =
            Account::open(self.launcher.home.users().join(hex::encode(user.0)), &self.rules)?;
        Ok(accounts.entry(user).or_insert(account.into()).clone())
    }

    fn resume(&self, user: PublicKey, account: &Account, name: &Name) -> Result<()> {
        let _changing = account.changing.lock();
        let Some(label) = account.label(name)? else { return Ok(()) };
        let tree = self.launcher.trees.get(label.identity.tree);
        let tree = tree.ok_or(Error::Unusable(
            "its bundle has left the cache; its owner must `start` it".into(),
        ))?;
        self.approve(user, account, &label.identity)?;
        self.start_named(account, name, label, tree)
    }

    /// Call it while holding the account's `changing`.
    fn approve(&self, user: PublicKey, account: &Account, identity: &Identity) -> Result<()> {
        if self.closing.load(Relaxed) {
            return Err(Fault::interrupted("the server is shutting down").into());
        }
        if identity.owner != user {
            return Err(
                Fault::refused("the bundle has another owner than the key that sent it").into()
            );
        }
        // A tmpfs of size zero has no limit.
        if identity.limits.memory < 1 << 20 {
            return Err(Fault::limit("the bundle's memory limit is under 1M").into());
        }
        self.rules.check_ports(&identity.limits)?;
        account.running.lock().check_room(&self.rules, identity)?;

        let mut listeners = self.listeners.lock();
        for port in &identity.limits.listen {
            let holder = listeners.get(port).filter(|holder| **holder != user);
            let holder = holder.and_then(|holder| self.accounts.lock().get(holder).cloned());
            let uses_it = |holder: Arc<Account>| {
                holder.changing.is_locked()
                    || holder.running.lock().identities().any(|it| it.limits.listen.contains(port))
            };
            if holder.is_some_and(uses_it) {
                return Err(Fault::limit(format!(
                    "another user of the server listens on port {port}"
                ))
                .into());
            }
            listeners.insert(*port, user);
        }
        Ok(())
    }

    fn launch(
        &self,
        user: PublicKey,
        account: &Arc<Account>,
        digest: Digest,
        client: &TcpStream,
    ) -> Result<Option<Response>> {
        let changing = account.changing.lock();
        let mut source = Timed { client, deadline: Instant::now() + UPLOAD_PATIENCE };
        lobby::respond(client, &Response::Done).step("ask for the label")?;
        let label: Bytes = source.receive(MAX_LABEL)?;
        if Digest::of(&label) != digest {
            return Err(Fault::refused("the label is not the one that the order names").into());
        }
        let label = Label::from_stored(&label).map_err(Fault::failed)?;
        self.approve(user, account, &label.identity)?;
        let tree = self.tree_for(account, label.identity.tree, &mut source)?;

        let spare = account.take_spare(digest);
        if let Some(name) = label.identity.name.clone() {
            return self.start_named(account, &name, label, tree).map(|()| Some(Response::Done));
        }
        let run = self.claim(account, spare, &label, &tree)?;
        drop(changing);
        self.see_through(account, &run, client);
        // Without a spare the next run only starts later.
        let _ = self.keep_spare(account, &label, &tree);
        Ok(None)
    }

    fn start_named(&self, account: &Account, name: &Name, label: Label, tree: Tree) -> Result<()> {
        let current = account.running.lock().named.get(name).cloned();
        if current.is_some_and(|current| current.label.digest() == label.digest()) {
            return Ok(());
        }
        let folder = account.enclave(name);
        if !folder.exists() && account.enclaves()?.len() >= MAX_NAMES {
            return Err(
                Fault::limit(format!("a user may keep {MAX_NAMES} enclaves; remove one")).into()
            );
        }
        self.stop(account, name);
        let vault = Vault::open(&folder.join(SEALED), account.disk.clone())?;
        donjon_home::save(&folder.join(LABEL), &label)?;
        let supervisor = Supervisor::start(&self.launcher, label, tree, vault)?;
        account.running.lock().named.insert(name.clone(), supervisor);
        Ok(())
    }

    fn stop(&self, account: &Account, name: &Name) {
        let supervisor = account.running.lock().named.get(name).cloned();
        supervisor.inspect(|supervisor| supervisor.stop());
        account.running.lock().named.remove(name);
    }

    fn carry_out(
        &self,
        user: PublicKey,
        task: Task,
        client: &TcpStream,
    ) -> Result<Option<Response>> {
        let account = self.account(user)?;
        match task {
            Task::Launch(digest) => return self.launch(user, &account, digest, client),
            Task::Inspect(name) => {
                let otherwise =
                    match account.resuming.load(Relaxed) && account.label(&name)?.is_some() {
                        true => Standing { phase: Phase::Starting, pid: None },
                        false => Standing::STOPPED,
                    };
                let supervisor = account.running.lock().named.get(&name).cloned();
                return Ok(Some(Response::Standing(
                    supervisor.map_or(otherwise, |it| it.standing()),
                )));
            }
            Task::Stop(name) => {
                let (_changing, label) =
                    (account.changing.lock(), account.enclave(&name).join(LABEL));
                donjon_home::if_present(fs::remove_file(&label)).at("remove", label)?;
                self.stop(&account, &name);
            }
            Task::Remove(name) => {
                let _changing = account.changing.lock();
                self.stop(&account, &name);
                account.remove(&name)?;
            }
        }
        Ok(Some(Response::Done))
    }
}

impl Desk for Server {
    fn host_key(&self) -> PublicKey {
        self.host
    }

    fn visit(
        &self,
        owner: Option<PublicKey>,
        name: &Name,
        client: &TcpStream,
    ) -> std::result::Result<(), Fault> {
        let account = owner.and_then(|owner| self.accounts.lock().get(&owner).cloned());
        let resuming = account.as_ref().is_some_and(|account| account.resuming.load(Relaxed));
        let supervisor =
            account.and_then(|account| account.running.lock().named.get(name).cloned());
        if resuming && supervisor.is_none() {
            return Err(Fault::interrupted("the server is still bringing enclaves back"));
        }
        self.counters.sessions.fetch_add(supervisor.is_some().into(), Relaxed);
        let absent = || {
            Fault::failed(format!(
                "`{name}` is not running there; its owner resumes it with `donjon start`"
            ))
        };
        supervisor.ok_or_else(absent)?.admit(client)
    }

    fn order(
        &self,
        user: PublicKey,
        task: Task,
        client: &TcpStream,
    ) -> std::result::Result<Option<Response>, Fault> {
        // Read each time, so that a change needs no restart. A file that is broken admits nobody.
        let users =
            rules::read_users(&self.rules.users).inspect_err(|error| eprintln!("donjon: {error}"));
        if !users.is_ok_and(|users| users.contains(&user)) {
            self.counters.unknown_users.fetch_add(1, Relaxed);
            return Err(Fault::refused(format!(
                "{user} is not a user of this server; its operator adds that line to the users file"
            )));
        }
        self.carry_out(user, task, client).map_err(|error| {
            self.counters.failed_orders.fetch_add(1, Relaxed);
            match error {
                Error::Fault(fault) => fault,
                other => Fault::host(other),
            }
        })
    }
}
