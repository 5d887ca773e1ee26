//! The callers: their grants, and the connections that they have open under those grants.

use std::sync::Arc;

use donjon_protocol::fault::Fault;
use donjon_protocol::grant::Grant;
use donjon_protocol::identity::Name;
use donjon_protocol::session::Answer;
use donjon_store::Store;

use crate::access::{Access, Principal};
use crate::direct::DirectConnections;
use crate::flusher::Flusher;
use crate::handshakes::Handshakes;
use crate::link::TlsLink;
use crate::open_sessions::OpenSessions;

pub struct Callers {
    pub(crate) access: &'static Access,
    pub(crate) handshakes: &'static Handshakes,
    pub(crate) sessions: &'static OpenSessions,
    pub directs: &'static DirectConnections,
    pub(crate) flusher: &'static Flusher,
}

impl Callers {
    pub(crate) fn grant(&self, store: &Store, grant: Grant) -> Result<(), Fault> {
        self.change_grants(|| self.access.grant(store, grant))
    }

    pub(crate) fn revoke(&self, store: &Store, caller: &Name) -> Result<(), Fault> {
        self.change_grants(|| self.access.revoke(store, caller))
    }

    /// Also ends the sessions that began under a grant that the change removes or replaces.
    fn change_grants(&self, change: impl FnOnce() -> Result<(), Fault>) -> Result<(), Fault> {
        let mut gone = self.access.grants();
        let changed = change();
        let kept = self.access.grants();
        gone.retain(|grant| !kept.contains(grant));
        let links = self.sessions.links(|key| gone.iter().any(|grant| grant.key == *key));
        for link in &links {
            link.send(0, Answer::Fault(Fault::refused("the grant was revoked")));
            link.close();
        }
        self.directs.close(|link| links.iter().any(|it| Arc::ptr_eq(it, link)));
        self.flusher.flush_audit();
        changed
    }

    /// Closes a session, and lets a waiting connection take its place.
    pub(crate) fn end_session(&self, caller: &Principal, link: &Arc<TlsLink>) {
        link.close();
        self.directs.close(|other| Arc::ptr_eq(other, link));
        self.sessions.remove(caller, link);
        self.handshakes.wake();
    }
}
