//! `donjon serve`: a host for many owners, each of whom brings a bundle that may be hostile.

mod account;
mod metrics;
mod named;
mod orders;
mod rules;
mod runs;
mod uploads;
mod users;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use donjon_launcher::{Egress, frontend};
use donjon_local_files::At;
use donjon_protocol::crypto::PublicKey;
use donjon_protocol::fault::Fault;
use donjon_protocol::identity::{Identity, Limits, Name};
use donjon_protocol::network::Ports;
use parking_lot::{Mutex, RwLock};

pub use rules::ServerRules;

use self::account::Account;
use crate::bundle::Tree;
use crate::launcher::Launcher;
use crate::users::UsersFile;
use crate::{Error, Result, platforms};

pub struct Server {
    launcher: Launcher,
    host: PublicKey,
    rules: ServerRules,
    accounts: Mutex<BTreeMap<PublicKey, Arc<Account>>>,
    /// Who may listen on each port. All enclaves have one uid, so two could share a port.
    listeners: Mutex<BTreeMap<Ports, PublicKey>>,
    /// Held for writing while trees that nobody claims are removed from the cache.
    evicting: RwLock<()>,
    closing: AtomicBool,
    users: UsersFile,
    counters: metrics::Counters,
    _lock: File,
}

impl Server {
    /// Brings back the enclaves that were running, and takes connections.
    pub fn start(
        launcher: Launcher,
        rules: ServerRules,
        listener: TcpListener,
    ) -> Result<Arc<Self>> {
        let own_port = listener.local_addr().ok().map(|it| it.port());
        let egress = Egress::Offered { connect: rules.connect.clone(), own_port };
        let launcher = Launcher { is_shared: true, egress, ..launcher };
        let folder = launcher.home.users();
        donjon_local_files::make_folder(&folder)?;
        let lock = File::open(&folder).at("open", &folder)?;
        lock.try_lock()
            .map_err(|_| Error::Unusable("another server is using this DONJON_HOME".into()))?;
        let (accounts, listeners, evicting, closing, counters) = Default::default();
        let (host, users) = (launcher.key.public(), UsersFile::at(rules.users.clone()));
        let server = Arc::new(Self {
            launcher,
            host,
            rules,
            accounts,
            listeners,
            evicting,
            closing,
            users,
            counters,
            _lock: lock,
        });
        let (users, follower) = (server.users.read()?, server.clone());
        users.iter().try_for_each(|user| server.resume_all(*user))?;
        crate::spawn("users", move || follower.follow_users(users))?;
        frontend::serve(listener.into(), server.clone())?;
        Ok(server)
    }

    /// Ends every enclave in good order. The named ones come back with the next server. Gives the
    /// enclaves that had to be killed, or could not store all their changes, each with the cause.
    pub fn shut_down(&self) -> Vec<(Name, Fault)> {
        self.closing.store(true, Relaxed);
        let accounts = self.accounts.lock().clone();
        end_all(accounts.values(), &Fault::host("the server is shutting down"))
    }

    fn folder_of(&self, user: PublicKey) -> PathBuf {
        self.launcher.home.users().join(hex::encode(user.0))
    }

    fn account(&self, user: PublicKey) -> Result<Arc<Account>> {
        let mut accounts = self.accounts.lock();
        if let Some(account) = accounts.get(&user) {
            return Ok(account.clone());
        }
        let account = Account::open(self.folder_of(user), &self.rules)?;
        Ok(accounts.entry(user).or_insert(account.into()).clone())
    }

    /// Call it while holding the account's `changing`. Without `tree`, its memory is left out.
    fn approve(
        &self,
        user: PublicKey,
        account: &Account,
        identity: &Identity,
        tree: Option<&Tree>,
    ) -> Result<()> {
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
        self.rules.check_ports(identity)?;
        self.check_room(account, identity, tree)?;
        self.claim_ports(user, &identity.limits)
    }

    fn check_room(&self, account: &Account, wanted: &Identity, tree: Option<&Tree>) -> Result<()> {
        let memory = platforms::memory_charged(wanted, tree);
        Ok(account.running.lock().check_room(&self.rules, wanted, memory)?)
    }

    fn claim_ports(&self, user: PublicKey, limits: &Limits) -> Result<()> {
        let wanted = published_ports([limits]);
        let mut listeners = self.listeners.lock();
        let holders: BTreeSet<_> = wanted.iter().flat_map(|port| listeners.get(port)).collect();
        for holder in holders.into_iter().filter(|holder| **holder != user) {
            let Some(account) = self.accounts.lock().get(holder).cloned() else { continue };
            // An enclave that is being started is not among those that run yet.
            let is_changing = account.changing.is_locked();
            let used = published_ports(account.running.lock().identities().map(|it| &it.limits));
            let mut held = wanted.iter().filter(|port| listeners.get(port) == Some(holder));
            if let Some(port) = held.find(|port| is_changing || used.contains(port)) {
                let taken = format!("another user of the server listens on port {port}");
                return Err(Fault::limit(taken).into());
            }
        }
        listeners.extend(wanted.into_iter().map(|port| (port, user)));
        Ok(())
    }
}

/// Ends the accounts' enclaves in parallel. The named ones keep their labels, and so can be
/// resumed.
fn end_all<'a>(
    accounts: impl Iterator<Item = &'a Arc<Account>>,
    why: &Fault,
) -> Vec<(Name, Fault)> {
    let failures = &Mutex::new(Vec::new());
    std::thread::scope(|scope| {
        for account in accounts {
            let running = std::mem::take(&mut *account.running.lock());
            for run in running.runs.into_iter().chain(running.spare) {
                scope.spawn(move || run.instance.abort(why.clone()));
            }
            for (name, supervisor) in running.named {
                scope.spawn(move || {
                    supervisor.stop();
                    failures.lock().extend(supervisor.check_saved().err().map(|it| (name, it)));
                });
            }
        }
    });
    std::mem::take(&mut *failures.lock())
}

/// The ports that these limits publish, with each range split into single ports.
fn published_ports<'a>(limits: impl IntoIterator<Item = &'a Limits>) -> BTreeSet<Ports> {
    let rules: BTreeSet<_> = limits.into_iter().flat_map(Limits::listen_rules).collect();
    let mut ports = BTreeSet::new();
    for rule in rules {
        // The rules are sorted, so each port of this rule up to the highest port so far has been
        // added already.
        let each = rule.range().rev().map(|port| Ports::one(rule.transport(), port));
        let highest = ports.last().copied();
        ports.extend(each.take_while(|port| Some(*port) > highest));
    }
    ports
}
