//! Direct connections: a local caller's plain calls go straight to the workload's process.
//!
//! A hop through the core would take longer than a small call does. The workload's process gets
//! a key for that one connection, and none of the session's. It counts the calls for the audit log.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use donjon_protocol::audit::MAY;
use donjon_protocol::crypto::{PublicKey, Secret};
use donjon_protocol::fault::Fault;
use donjon_protocol::session::{Answer, Direct};
use parking_lot::Mutex;

use crate::access::{Access, Principal};
use crate::audit::EventRef;
use crate::common::CommonParts;
use crate::deploy::Deployed;
use crate::link::TlsLink;
use crate::sandbox::Admission;

pub struct DirectConnections {
    common: CommonParts,
    access: &'static Access,
    deployed: &'static Deployed,
    last_id: AtomicU64,
    /// The caller and the session of each connection.
    open: Mutex<BTreeMap<u64, (Principal, Arc<TlsLink>)>>,
}

impl DirectConnections {
    pub(crate) fn new(
        common: CommonParts,
        access: &'static Access,
        deployed: &'static Deployed,
    ) -> Self {
        Self { common, access, deployed, last_id: AtomicU64::new(0), open: Mutex::default() }
    }

    pub(crate) fn is_offered(&self, caller: &Principal, link: &TlsLink) -> bool {
        matches!(caller, Principal::Granted(..))
            && link.is_switchless()
            && self.common.image.direct_calls.is_some()
    }

    /// The caller gets a socket even if this fails, since it waits for one.
    pub(crate) fn open(
        &self,
        caller: &Principal,
        link: &Arc<TlsLink>,
        client: PublicKey,
    ) -> Result<Direct, Fault> {
        let CommonParts { identity, image, logs, state, .. } = self.common;
        let (ours, theirs) =
            UnixStream::pair().inspect_err(|_| link.close()).map_err(Fault::host)?;
        link.pass(theirs.as_fd());
        let (Principal::Granted(granted, _), Some(workload)) = (caller, image.direct_calls) else {
            return Err(Fault::failed("this session can have no direct connection"));
        };
        let _boot = self.deployed.wait_until_callable()?;
        logs.note_ahead(state.store()?, caller, "direct", "")?;
        let (id, key) = (self.last_id.fetch_add(1, Relaxed), Secret::random());
        // With this lock, a revocation either finds the connection in the map, or has already taken
        // away the permits that are read next.
        let mut open = self.open.lock();
        let direct = Direct {
            key: key.public_key(),
            granted: self.access.callable(granted),
            pinned: identity.pin.as_ref().map(|pin| pin.functions.clone()),
        };
        let admission =
            Admission { id, caller: *granted, keys: (client, key), direct: direct.clone() };
        workload.admit(admission, ours)?;
        open.insert(id, (caller.clone(), link.clone()));
        Ok(direct)
    }

    /// Closes the direct connections of these sessions. If there are any, the calls on all
    /// connections are counted too.
    pub(crate) fn close(&self, is_closed: impl Fn(&Arc<TlsLink>) -> bool) {
        let closed = {
            let open = self.open.lock();
            open.iter()
                .filter(|(_, (_, link))| is_closed(link))
                .map(|(id, _)| *id)
                .collect::<Vec<_>>()
        };
        if let (Some(workload), [_, ..]) = (self.common.image.direct_calls, &closed[..]) {
            workload.settle(closed.clone());
            self.open.lock().retain(|id, _| !closed.contains(id));
        }
    }

    /// Brings the audit log up to date with the direct connections.
    pub(crate) fn count_calls(&self) {
        let is_any_open = !self.open.lock().is_empty();
        self.common.image.direct_calls.filter(|_| is_any_open).inspect(|it| it.settle(Vec::new()));
    }

    /// Adds to the audit log the calls that the workload reports for one connection.
    pub fn note_calls(&self, id: u64, function: &str, count: u32, allowed: bool) {
        let caller = self.open.lock().get(&id).map(|(caller, _)| caller.clone());
        if let Some(caller) = caller {
            let event =
                EventRef { caller: caller.name(), operation: "call", target: function, allowed };
            self.common.logs.note_many(event, count.into());
        }
    }

    /// The workload has ended. Its direct callers read the reason from their sessions.
    pub(crate) fn end_all(&self, why: &Fault) {
        let open = std::mem::take(&mut *self.open.lock());
        for (caller, link) in open.into_values() {
            // The workload may have died before it reported its last calls.
            if self.common.state.ending().is_none() {
                self.common.logs.note(&caller, &format!("{MAY}direct"), "", true);
            }
            link.send(0, Answer::Fault(why.clone()));
            link.close();
        }
    }
}
