//! The nameless enclaves of `run --on`, and the spare enclave that waits for a user's next run.

use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use donjon_launcher::{Instance, frontend};
use donjon_protocol::crypto::Digest;
use donjon_protocol::fault::Fault;
use rustix::event::{PollFd, PollFlags, Timespec};

use super::Server;
use super::account::{Account, NamelessEnclave};
use crate::bundle::{Label, Tree};
use crate::{Result, platforms};

const SPARE_LIFE: Duration = Duration::from_secs(300);

impl Account {
    /// The spare, if it was started from this label. Any other is ended.
    pub(super) fn take_spare(&self, label: Digest) -> Option<NamelessEnclave> {
        let spare = self.running.lock().spare.take()?;
        if spare.label == label && !spare.instance.has_exited() {
            return Some(spare);
        }
        spare.instance.kill_after(Duration::ZERO);
        None
    }
}

impl Server {
    pub(super) fn claim(
        &self,
        account: &Account,
        spare: Option<NamelessEnclave>,
        label: &Label,
        tree: &Tree,
    ) -> Result<NamelessEnclave> {
        self.counters.runs.fetch_add(1, Relaxed);
        self.counters.spares_used.fetch_add(spare.is_some().into(), Relaxed);
        let run = spare.map_or_else(|| self.start_run(label, tree), Ok)?;
        account.running.lock().runs.push(run.clone());
        Ok(run)
    }

    /// Hands the client to the enclave, waits for the run to end, and then releases the enclave.
    pub(super) fn serve_run(&self, account: &Account, run: &NamelessEnclave, client: &TcpStream) {
        frontend::start_session(client, &run.instance);
        self.watch_run(&run.instance, client);
        account.running.lock().runs.retain(|other| !Arc::ptr_eq(&other.instance, &run.instance));
        let _ = client.shutdown(Shutdown::Write);
    }

    fn start_run(&self, label: &Label, tree: &Tree) -> Result<NamelessEnclave> {
        let instance = self.launcher.start(self.launcher.set_up(label, tree)?, None)?;
        let identity = label.identity.clone();
        let memory_charged = platforms::memory_charged(&identity, Some(tree));
        Ok(NamelessEnclave { label: label.digest(), identity, memory_charged, instance })
    }

    /// Returns when the enclave has ended: by itself, with its client, or at the time quota.
    fn watch_run(&self, instance: &Instance, client: &TcpStream) {
        let deadline = Instant::now() + self.rules.time;
        let mut watched = [
            PollFd::from_borrowed_fd(instance.exited(), PollFlags::IN),
            PollFd::new(client, PollFlags::RDHUP),
        ];
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            if let Ok(1..) =
                rustix::event::poll(&mut watched, Timespec::try_from(left).ok().as_ref())
            {
                instance.end_run();
                instance.wait();
                return;
            }
        }
        instance.abort(Fault::limit(format!(
            "stopped at the server's time quota of {:?}",
            self.rules.time
        )));
        // A relay may still be carrying that message to the client.
        let _ = rustix::event::poll(&mut watched[1..], Some(&Timespec { tv_sec: 1, tv_nsec: 0 }));
    }

    pub(super) fn keep_spare(
        &self,
        account: &Arc<Account>,
        label: &Label,
        tree: &Tree,
    ) -> Result<()> {
        let changing = account.changing.lock();
        // A spare that could listen would hold its port against other users.
        let may_listen = label.identity.limits.listen_rules().next().is_some();
        // The user's next order would have to wait for a VM to boot.
        let is_slow = label.identity.platform.capabilities().boots_kernel;
        if account.running.lock().spare.is_some() || may_listen || is_slow {
            return Ok(());
        }
        self.approve(label.identity.owner, account, &label.identity, Some(tree))?;
        let spare = self.start_run(label, tree)?;
        let (account, instance) = (account.clone(), spare.instance.clone());
        account.running.lock().spare = Some(spare);
        drop(changing);
        crate::spawn("spare", move || {
            let timeout = Timespec::try_from(SPARE_LIFE).ok();
            let _ = rustix::event::poll(
                &mut [PollFd::from_borrowed_fd(instance.exited(), PollFlags::IN)],
                timeout.as_ref(),
            );
            let unclaimed =
                account.running.lock().spare.take_if(|it| Arc::ptr_eq(&it.instance, &instance));
            unclaimed.into_iter().for_each(|spare| spare.instance.kill_after(Duration::ZERO));
        })
    }
}
