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
use minicbor::{Decode, Encode};
use parking_lot::Mutex;

use crate::Enclave;
use crate::access::Principal;
use crate::audit::EventRef;
use crate::link::TlsLink;

/// What the workload's process needs to serve one connection.
#[derive(Encode, Decode)]
pub struct Admission {
    #[n(0)]
    pub id: u64,
    /// The key of the grant. Connections under one grant share an allowance.
    #[n(1)]
    pub caller: PublicKey,
    /// The key that the other end must prove, and the one to prove to it.
    #[n(2)]
    pub keys: (PublicKey, Secret),
    #[n(3)]
    pub direct: Direct,
}

/// The workload's process, as far as it takes direct connections.
pub trait DirectCalls: Sync {
    fn admit(&self, admission: Admission, socket: UnixStream) -> Result<(), Fault>;

    /// Returns once these connections are closed, and all calls so far have been counted.
    fn settle(&self, closed: Vec<u64>);
}

#[derive(Default)]
pub struct Directs {
    last_id: AtomicU64,
    /// The caller and the session of each connection.
    open: Mutex<BTreeMap<u64, (Principal, Arc<TlsLink>)>>,
}

impl Enclave {
    pub(crate) fn offers_direct(&self, caller: &Principal, link: &TlsLink) -> bool {
        matches!(caller, Principal::Granted(..))
            && link.is_switchless()
            && self.image.direct_calls().is_some()
    }

    /// A socket goes to the caller whatever the answer, since the caller waits for one.
    pub(crate) fn open_direct(
        &'static self,
        caller: &Principal,
        link: &Arc<TlsLink>,
        client: PublicKey,
    ) -> Result<Direct, Fault> {
        let (ours, theirs) =
            UnixStream::pair().inspect_err(|_| link.close()).map_err(Fault::host)?;
        link.pass(theirs.as_fd());
        let (Principal::Granted(granted, _), Some(workload)) = (caller, self.image.direct_calls())
        else {
            return Err(Fault::failed("this session can have no direct connection"));
        };
        let _boot = self.wait_until_callable()?;
        self.note_ahead(caller, "direct", "")?;
        let (id, key) = (self.directs.last_id.fetch_add(1, Relaxed), Secret::random());
        // A revocation either finds the connection here, or has taken the permits away before.
        let mut open = self.directs.open.lock();
        let direct = Direct {
            key: key.public_key(),
            granted: self.access.callable(granted),
            pinned: self.identity.pin.as_ref().map(|pin| pin.functions.clone()),
        };
        let admission =
            Admission { id, caller: *granted, keys: (client, key), direct: direct.clone() };
        workload.admit(admission, ours)?;
        open.insert(id, (caller.clone(), link.clone()));
        Ok(direct)
    }

    /// Closes the direct connections of these sessions, and counts the calls on all.
    pub(crate) fn close_direct(&self, is_closed: impl Fn(&Arc<TlsLink>) -> bool) {
        let closed = {
            let open = self.directs.open.lock();
            open.iter()
                .filter(|(_, (_, link))| is_closed(link))
                .map(|(id, _)| *id)
                .collect::<Vec<_>>()
        };
        if let (Some(workload), [_, ..]) = (self.image.direct_calls(), &closed[..]) {
            workload.settle(closed.clone());
            self.directs.open.lock().retain(|id, _| !closed.contains(id));
        }
    }

    /// Brings the audit log up to date with the direct connections.
    pub(crate) fn count_direct_calls(&self) {
        let is_any_open = !self.directs.open.lock().is_empty();
        self.image.direct_calls().filter(|_| is_any_open).inspect(|it| it.settle(Vec::new()));
    }

    /// The workload's word on calls that have come over one connection.
    pub fn note_direct(&self, id: u64, function: &str, count: u32, allowed: bool) {
        let caller = self.directs.open.lock().get(&id).map(|(caller, _)| caller.clone());
        if let Some(caller) = caller {
            let act =
                EventRef { caller: caller.name(), operation: "call", target: function, allowed };
            self.note_many(act, count.into());
        }
    }

    /// The workload has ended, and its callers look to their sessions for the reason.
    pub(crate) fn end_directs(&self, why: &Fault) {
        let open = std::mem::take(&mut *self.directs.open.lock());
        for (caller, link) in open.into_values() {
            // The last counts may have died with the workload.
            if self.ending.get().is_none() {
                self.note(&caller, &format!("{MAY}direct"), "", true);
            }
            link.send(0, Answer::Fault(why.clone()));
            link.close();
        }
    }
}
