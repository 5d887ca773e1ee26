//! What a server does for a visitor, and for a user's signed order.

use std::fs;
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use donjon_home::At;
use donjon_protocol::control::Phase;
use donjon_protocol::crypto::{Digest, PublicKey};
use donjon_protocol::encoding::{Bytes, Stored};
use donjon_protocol::fault::Fault;
use donjon_protocol::identity::Name;
use donjon_protocol::lobby::{Response, Standing, Task};

use super::Server;
use super::account::Account;
use crate::bundle::{Label, MAX_LABEL};
use crate::lobby::{self, Desk, Timed};
use crate::resident::LABEL;
use crate::{Error, Result, Step};

const UPLOAD_PATIENCE: Duration = Duration::from_secs(900);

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
            Fault::failed(match owner.is_some_and(|owner| self.is_former_user(owner)) {
                true => format!(
                    "`{name}` is stopped, since its owner is no longer a user of this server; it \
                     resumes once the operator puts that key back into the users file"
                ),
                false => format!(
                    "`{name}` is not running there; its owner resumes it with `donjon start`"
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
        let users = self.read_users().map_err(|_| {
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
            match error {
                Error::Fault(fault) => fault,
                other => Fault::host(other),
            }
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
            Task::Inspect(name) => {
                let otherwise =
                    match account.resuming.load(Relaxed) && account.label(&name)?.is_some() {
                        true => Standing { phase: Phase::Starting, ..Standing::STOPPED },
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
}
