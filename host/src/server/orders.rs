//! What a server does for a visitor, and for a user's signed order.

use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use donjon_launcher::frontend::{self, DeadlineStream, Handler};
use donjon_protocol::control::Phase;
use donjon_protocol::crypto::{Digest, PublicKey};
use donjon_protocol::fault::Fault;
use donjon_protocol::hosting::{EnclaveStatus, Response, Restore, Task};
use donjon_protocol::identity::Name;

use super::Server;
use super::account::Account;
use crate::bundle::{Label, Tree};
use crate::standalone::restore::{self, StagedRestore};
use crate::{Result, Step};

impl Handler for Server {
    fn host_key(&self) -> PublicKey {
        self.host
    }

    fn connect(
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
            Fault::failed(match owner.is_some_and(|owner| self.is_former_user(owner)) {
                true => format!(
                    "`{name}` is stopped, since its owner is no longer a user of this server; it \
                     resumes once the operator puts that key back into the users file"
                ),
                false => format!(
                    "`{name}` is not running there; its owner resumes it with `donjon start KIND --name {name}`"
                ),
            })
        };
        supervisor.ok_or_else(absent)?.admit(client)
    }

    fn order(
        &self,
        user: PublicKey,
        task: Task,
        client: &TcpStream,
    ) -> std::result::Result<Option<Response>, Fault> {
        // Read each time, so that a change counts at once.
        let users = self.users.read().map_err(|_| {
            Fault::host("the server cannot read its file of users; its log tells its operator why")
        })?;
        if !users.contains(&user) {
            self.counters.unknown_users.fetch_add(1, Relaxed);
            return Err(Fault::refused(format!(
                "{user} is not a user of this server; its operator adds that line to the users file"
            )));
        }
        self.carry_out(user, task, client).map_err(|error| {
            self.counters.failed_orders.fetch_add(1, Relaxed);
            error.into_fault()
        })
    }
}

impl Server {
    fn carry_out(
        &self,
        user: PublicKey,
        task: Task,
        client: &TcpStream,
    ) -> Result<Option<Response>> {
        let account = self.account(user)?;
        match task {
            Task::Launch(digest) => return self.launch(user, &account, digest, client),
            Task::LaunchCore(digest) => {
                return self.launch_core(user, &account, digest, client).map(|()| None);
            }
            Task::Restore(order) => self.restore(user, &account, &order, client)?,
            Task::Restored(name, id) => {
                let _none_under_way = account.changing.lock();
                restore::tidy(&account.enclave(&name), &account.disk)?;
                restore::confirm(&account.enclave(&name), id)?;
            }
            Task::Inspect(name) => {
                let otherwise =
                    match account.resuming.load(Relaxed) && account.label(&name)?.is_some() {
                        true => EnclaveStatus { phase: Phase::Starting, ..EnclaveStatus::STOPPED },
                        false => EnclaveStatus::STOPPED,
                    };
                let supervisor = account.running.lock().with_workload(&name);
                return Ok(Some(Response::EnclaveStatus(
                    supervisor.map_or(otherwise, |it| it.status()),
                )));
            }
            Task::Stop(name) => {
                let _changing = account.changing.lock();
                account.remove_label(&name)?;
                if let Some(fault) = self.stop(&account, &name) {
                    return Ok(Some(Response::Fault(fault)));
                }
            }
            Task::Remove(name) => {
                let _changing = account.changing.lock();
                self.stop(&account, &name);
                account.remove(&name)?;
            }
        }
        Ok(Some(Response::Done))
    }

    /// Call it while holding the account's `changing`.
    fn take_bundle(
        &self,
        user: PublicKey,
        account: &Account,
        digest: Digest,
        client: &TcpStream,
    ) -> Result<(Label, Tree)> {
        let mut source = DeadlineStream::for_upload(client);
        let label: Label = source.receive_label(digest)?;
        self.approve(user, account, &label.identity, None)?;
        let tree = self.tree_for(account, label.identity.tree, &mut source)?;
        // Only now is it known what the files add to the memory.
        self.check_room(account, &label.identity, Some(&tree))?;
        Ok((label, tree))
    }

    /// Returns when the client has hung up.
    fn launch_core(
        &self,
        user: PublicKey,
        account: &Account,
        digest: Digest,
        client: &TcpStream,
    ) -> Result<()> {
        let changing = account.changing.lock();
        let (label, tree) = self.take_bundle(user, account, digest, client)?;
        // No spare has the label of a named enclave, so this ends the spare if there is one.
        account.take_spare(digest);
        let name = name_in(&label)?;
        let core = self.start_core_alone(account, &name, label, tree)?;
        drop(changing);
        let told = frontend::respond(client, &Response::Done).step("answer the order");
        frontend::await_hangup(client);
        let _changing = account.changing.lock();
        if account.running.lock().named.get(&name).is_some_and(|it| Arc::ptr_eq(it, &core)) {
            self.stop(account, &name);
        }
        Ok(told?)
    }

    /// The bundle is approved first, so that no state is replaced for the sake of a bundle that may
    /// not run here.
    fn restore(
        &self,
        user: PublicKey,
        account: &Account,
        order: &Restore,
        client: &TcpStream,
    ) -> Result<()> {
        let _changing = account.changing.lock();
        let (label, _) = self.take_bundle(user, account, order.label, client)?;
        let name = name_in(&label)?;
        frontend::respond(client, &Response::Done).step("take the bundle")?;
        let folder = account.folder_for(&name)?;
        let mut incoming =
            StagedRestore::begin(&folder, &label.identity, order, account.disk.clone())?;
        incoming.receive(&mut DeadlineStream::for_upload(client))?;
        self.stop(account, &name);
        account.remove_label(&name)?;
        incoming.put_in_place()
    }

    fn launch(
        &self,
        user: PublicKey,
        account: &Arc<Account>,
        digest: Digest,
        client: &TcpStream,
    ) -> Result<Option<Response>> {
        let changing = account.changing.lock();
        let (label, tree) = self.take_bundle(user, account, digest, client)?;
        let spare = account.take_spare(digest);
        if let Some(name) = label.identity.name.clone() {
            return self.start_named(account, &name, label, tree).map(|()| Some(Response::Done));
        }
        let run = self.claim(account, spare, &label, &tree)?;
        drop(changing);
        self.serve_run(account, &run, client);
        // Without a spare the next run only starts later.
        let _ = self.keep_spare(account, &label, &tree);
        Ok(None)
    }
}

fn name_in(label: &Label) -> Result<Name> {
    Ok(label.identity.name.clone().ok_or(Fault::failed("the bundle has no name"))?)
}
