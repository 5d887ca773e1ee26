//! One attested session: evidence first, then requests.

use std::cell::Cell;
use std::sync::Arc;

use donjon_protocol::cluster::ClusterAnswer;
use donjon_protocol::evidence::Binding;
use donjon_protocol::fault::{Fault, FaultKind};
use donjon_protocol::keys::{KeyAnswer, KeyRequest};
use donjon_protocol::receipt::{Action, Subject, call_digest, result_digest};
use donjon_protocol::session::{Answer, Envelope, Hello, LogView, Request};
use donjon_protocol::value::Value;
use parking_lot::RwLockReadGuard;

use crate::access::{self, Principal};
use crate::link::TlsLink;
use crate::quotas::Reservation;
use crate::request_reader::RequestReader;
use crate::supervision::Restart;
use crate::{
    Enclave, Invocation, KeyUser, Requester, Responder, backup, deploy, exec, logs, replica, run,
    unlock,
};
use donjon_store::Store;

const ENDORSEMENT: &str = "endorsement";

pub struct Session {
    pub enclave: &'static Enclave,
    pub link: Arc<TlsLink>,
    caller: Principal,
    inbox: RequestReader,
    has_asked_for_direct: bool,
}

impl Session {
    pub fn new(enclave: &'static Enclave, caller: Principal, link: Arc<TlsLink>) -> Self {
        let allowance = enclave.seats.take(&caller, &link);
        // The owner is not rationed: calls that hang must not keep a fix out.
        let inbox =
            RequestReader::new(link.clone(), allowance, !matches!(caller, Principal::Owner(_)));
        Self { enclave, link, caller, inbox, has_asked_for_direct: false }
    }

    pub fn serve(mut self, binding: &Binding) {
        Requester::serve(self.link.clone());
        if let Err(fault) = self.greet(binding).and_then(|()| self.converse()) {
            self.inbox.refuse(fault);
        }
    }

    fn greet(&self, binding: &Binding) -> Result<(), Fault> {
        if self.enclave.aborting.get().is_some() {
            return Err(Fault::interrupted("the enclave is ending"));
        }
        let attestation = self.enclave.attest(binding)?;
        let endorsement = self.enclave.store.get().map_or(Ok(None), |it| it.value(ENDORSEMENT))?;
        let Enclave { cluster, identity, .. } = self.enclave;
        let is_told = !identity.kind.runs_code() && !matches!(self.caller, Principal::Stranger(_));
        let is_owner = matches!(self.caller, Principal::Owner(_));
        let is_shown = is_owner || is_told && cluster.roster().is_some();
        let (roster, ledger) =
            (is_shown.then(|| cluster.signed_roster()).flatten(), is_owner.then_some(true));
        let direct = self.enclave.offers_direct(&self.caller, &self.link).then_some(true);
        let key_usage = (!identity.kind.runs_code()).then_some(true);
        let operations = Some(true);
        let hello =
            Hello { attestation, endorsement, roster, direct, ledger, key_usage, operations };
        self.link.send(0, Answer::Hello(hello.into()));

        let Principal::Stranger(key) = &self.caller else { return Ok(()) };
        self.enclave.note(&self.caller, "connect", &key.to_string(), false);
        self.enclave.store()?;
        Err(Fault::refused("this key has no grant, or its grant was revoked"))
    }

    fn converse(&mut self) -> Result<(), Fault> {
        while let Some((Envelope { id, body: request }, lease)) = self.next_request()? {
            match self.admit(&request).and_then(|()| self.handle(id, request, lease)) {
                Ok(Some(answer)) => self.link.send(id, answer),
                Ok(None) => {}
                Err(fault) => self.link.send(id, Answer::Fault(fault)),
            }
        }
        Ok(())
    }

    /// `None` once the peer has gone.
    pub fn next_request(&mut self) -> Result<Option<(Envelope<Request>, Reservation)>, Fault> {
        self.inbox.next_request()
    }

    fn admit(&self, request: &Request) -> Result<(), Fault> {
        let rule = access::rule(request);
        let verdict = self
            .enclave
            .access
            .check(&self.caller, &rule, || self.enclave.cluster.roster().is_some());
        let routine = matches!(
            request,
            Request::Status { .. }
                | Request::Parts(_)
                | Request::End
                | Request::Grants
                | Request::Inspect { is_routine: true }
                | Request::Direct(_)
        );
        // The owner's calls go on while the host takes no writes, for they may be what frees space.
        let is_owner = matches!(self.caller, Principal::Owner(_));
        if verdict.is_ok() && matches!(request, Request::Call { .. }) && !is_owner {
            return self.enclave.note_ahead(&self.caller, rule.operation, rule.target);
        }
        if verdict.is_err() || !(routine || matches!(request, Request::Key(_))) {
            self.enclave.note(&self.caller, rule.operation, rule.target, verdict.is_ok());
        }
        verdict
    }

    /// Gives the answer, unless that has been or will be sent otherwise.
    fn handle(
        &mut self,
        id: u64,
        request: Request,
        lease: Reservation,
    ) -> Result<Option<Answer>, Fault> {
        let enclave = self.enclave;
        let answer = match request {
            Request::Call { function, arguments, receipt } => {
                return self.call(id, function, arguments, receipt, lease).map(|()| None);
            }
            Request::Run { size, arguments, receipt, fetch } => {
                let ended = run::serve(self, id, size, &arguments, receipt, fetch);
                enclave.abort(ended.err().unwrap_or(Fault::failed("the client has gone")))
            }
            Request::Direct(key) => {
                // Linux limits the descriptors that one user has sent and nobody has received.
                let is_again = std::mem::replace(&mut self.has_asked_for_direct, true);
                if is_again || !enclave.offers_direct(&self.caller, &self.link) {
                    self.inbox
                        .refuse(Fault::refused("this session has no direct connection to get"));
                    self.link.close();
                    return Ok(None);
                }
                Answer::Direct(enclave.open_direct(&self.caller, &self.link, key)?)
            }
            Request::Key(request) => Answer::Key(self.use_key(request)?),
            Request::Image(message) => {
                let _boot = enclave.hold_boot()?;
                Answer::Image(enclave.image.command(&message)?.into())
            }
            Request::Cluster(request) => match replica::serve(enclave, request)? {
                answer @ ClusterAnswer::Restarting => {
                    self.restart(enclave.prepare_restart(), id, Answer::Cluster(answer));
                    return Ok(None);
                }
                answer => Answer::Cluster(answer),
            },
            Request::Deploy { size, plan } => {
                enclave.flush_audit();
                return deploy::deploy(self, id, size, *plan.unwrap_or_default()).map(|()| None);
            }
            Request::Rollback { with_data } => {
                enclave.flush_audit();
                return deploy::roll_back(self, id, with_data).map(|()| None);
            }
            Request::Restart => {
                enclave.store().and(enclave.require_workload())?;
                enclave.flush_audit();
                self.restart(enclave.prepare_restart(), id, Answer::Done);
                return Ok(None);
            }
            Request::Exec(exec) => {
                enclave.flush_audit();
                return exec::serve(self, id, exec).map(|()| None);
            }
            Request::Inspect { .. } => Answer::Report(deploy::report(enclave)?.into()),
            Request::Backup(request) => backup::serve(self, id, request).map(|()| Answer::Done)?,
            Request::Status { seen, booted } => Answer::Status(enclave.status(seen, booted)?),
            Request::Unlock(keys) => unlock::by_owner(enclave, *keys).map(|()| Answer::Done)?,
            Request::Endorse(endorsement) => enclave.store()?.commit(|change| {
                change.set(ENDORSEMENT, &Some(endorsement));
                Ok(Answer::Done)
            })?,
            Request::Logs(LogView::Crash, _) => {
                logs::send_crash_dump(enclave.store()?, &self.link, id).map(|()| Answer::Done)?
            }
            Request::Logs(view, filter) => {
                let (store, follows) = (enclave.store()?, view == LogView::Follow);
                enclave.drain_output();
                return enclave.logs.send(store, &self.link, id, filter, follows).map(|()| None);
            }
            Request::Audit => {
                enclave.count_direct_calls();
                let send = |batch| self.link.stream(id, Answer::AuditBatch(batch));
                Answer::AuditEnd(enclave.signer.sign(&enclave.audit.read(enclave.store()?, send)?))
            }
            Request::Grant(grant) => enclave
                .regrant(|store| enclave.access.grant(store, grant))
                .map(|()| Answer::Done)?,
            Request::Revoke(name) => enclave
                .regrant(|store| enclave.access.revoke(store, &name))
                .map(|()| Answer::Done)?,
            Request::Grants => enclave.store().map(|_| Answer::Grants(enclave.access.grants()))?,
            // What is left of a workload whose deploy has failed.
            Request::Parts(_)
            | Request::Input(_)
            | Request::Supply(_)
            | Request::Resize(_)
            | Request::End => {
                return Ok(None);
            }
        };
        Ok(Some(answer))
    }

    /// Sends `answer`, and restarts the workload. The client waits for the end of this session.
    pub fn restart(&self, restart: Restart, id: u64, answer: Answer) {
        restart.carry_out(|| {
            self.link.send(id, answer);
            if self.enclave.image.sandbox().is_some() {
                self.inbox.refuse(Fault::interrupted("the enclave is restarting"));
                self.link.close();
            }
        });
    }

    /// It is noted once it is known whether there is such a key. Otherwise made-up labels would
    /// fill the audit log's batch, and real ones would be counted as `*`.
    fn use_key(&self, request: KeyRequest) -> Result<KeyAnswer, Fault> {
        let Self { enclave, caller, .. } = self;
        enclave.wait_until_booted()?;
        let rule = access::key_rule(&request);
        let (operation, label) = (rule.operation, rule.target.to_owned());
        let is_owners_change = matches!(caller, Principal::Owner(_))
            && !matches!(request, KeyRequest::Sign { .. } | KeyRequest::Decrypt { .. });
        let is_noted = Cell::new(false);
        let user = KeyUser {
            sees: &|label| enclave.access.sees(caller, label),
            record_use: &|| {
                if is_owners_change {
                    return Ok(());
                }
                is_noted.set(true);
                enclave.note_ahead(caller, operation, &label)
            },
        };
        let answer = enclave.image.key(request, &user);
        if is_noted.get() {
            return answer;
        }
        let target = match &answer {
            Ok(KeyAnswer::Key(None)) | Err(Fault { kind: FaultKind::Missing, .. }) => "*",
            _ if enclave.identity.kind.runs_code() => "*",
            _ => &label,
        };
        enclave.note(caller, operation, target, true);
        answer
    }

    fn call(
        &self,
        id: u64,
        function: String,
        arguments: Value,
        receipt: bool,
        lease: Reservation,
    ) -> Result<(), Fault> {
        let enclave = self.enclave;
        let Value::List(arguments) = arguments else {
            return Err(Fault::failed("the arguments of a call are a list"));
        };
        let _boot = enclave.wait_until_callable()?;
        let pinned = enclave.identity.pin.is_some();
        let receipt = receipt.then(|| {
            let contents = deploy::merged(&enclave.deployments.lock());
            vec![
                (Subject::Code, contents.code_digest()),
                (Subject::Given, contents.given_digest()),
                (Subject::Arguments, call_digest(&function, &arguments)),
            ]
        });
        let may_run_code = matches!(self.caller, Principal::Owner(_)) && !pinned;
        let own_code_only = !enclave.access.names_module(&self.caller, &function);
        let link = self.link.clone();
        let unchecked = own_code_only.then(|| (self.caller.clone(), function.clone()));
        let responder = Responder::new(move |result| {
            if let (Err(Fault { kind: FaultKind::Refused, .. }), Some((caller, function))) =
                (&result, unchecked)
            {
                enclave.note(&caller, "call", &function, false);
            }
            let answer = result.map_or_else(Answer::Fault, |value| {
                let receipt = receipt.map(|mut subjects| {
                    subjects.push((Subject::Output, result_digest(&value)));
                    enclave.signer.receipt(Action::Call, subjects)
                });
                Answer::Returned(value, receipt)
            });
            link.send(id, answer);
            link.release_when_flushed(lease);
        });
        let timeout = enclave.identity.limits.timeout;
        let call = Invocation { function, arguments, may_run_code, timeout, own_code_only };
        enclave.image.call(call, responder);
        Ok(())
    }
}

impl Enclave {
    pub(crate) fn wait_until_callable(&self) -> Result<RwLockReadGuard<'_, ()>, Fault> {
        let boot = self.hold_boot()?;
        match self.identity.pin.is_some() && self.deployments.lock().is_empty() {
            true => Err(Fault::failed("the pinned code has not been deployed yet")),
            false => Ok(boot),
        }
    }

    /// Changes the grants, and ends the sessions that began under one that is gone.
    pub(crate) fn regrant(
        &self,
        change: impl FnOnce(&Store) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let Enclave { access, seats, .. } = self;
        let mut gone = access.grants();
        let change = change(self.store()?);
        let kept = access.grants();
        gone.retain(|grant| !kept.contains(grant));
        let links = seats.links(|key| gone.iter().any(|grant| grant.key == *key));
        for link in &links {
            link.send(0, Answer::Fault(Fault::refused("the grant was revoked")));
            link.close();
        }
        self.close_direct(|link| links.iter().any(|it| Arc::ptr_eq(it, link)));
        self.flush_audit();
        change
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.link.close();
        self.enclave.close_direct(|link| Arc::ptr_eq(link, &self.link));
        self.enclave.seats.leave(&self.caller, &self.link);
        self.enclave.gate.ring();
    }
}
