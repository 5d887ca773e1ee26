//! One attested session: evidence first, then requests.

use std::cell::Cell;
use std::sync::Arc;

use donjon_protocol::cluster::ClusterAnswer;
use donjon_protocol::crypto::Signed;
use donjon_protocol::encoding::encode;
use donjon_protocol::evidence::{Binding, Endorsement};
use donjon_protocol::fault::{Fault, FaultKind};
use donjon_protocol::keys::{KeyAnswer, KeyRequest};
use donjon_protocol::receipt::{Action, Subject, call_digest, result_digest};
use donjon_protocol::session::{Answer, Envelope, Hello, LogView, Request};
use donjon_protocol::value::Value;
use donjon_store::Store;

use crate::access::{self, Principal};
use crate::allowance::Reservation;
use crate::assembly::Core;
use crate::handshakes::PendingConnection;
use crate::image::{Invocation, KeyUser, Responder};
use crate::link::TlsLink;
use crate::output_log;
use crate::request_reader::RequestReader;
use crate::requester::Requester;
use crate::requests::{backup, exec, replica, run, status};
use crate::run::RunOptions;

const ENDORSEMENT: &str = "endorsement";

/// Starts a session on a connection whose handshake is done, or hands a peer's connection to the
/// node. Returns the connection if it must wait for another session to end. Strangers never wait.
pub fn start(core: &'static Core, connection: PendingConnection) -> Option<PendingConnection> {
    let Some((key, binding)) = connection.established() else { return Some(connection) };
    if let Some(member) = core.cluster.peer(&key) {
        core.logs.note_own("peer", member.name.as_str());
        let (socket, tls) = connection.into_socket();
        core.peers.welcome(member, socket, tls);
        return None;
    }
    let caller = core.callers.access.identify(key);
    let is_known = !matches!(caller, Principal::Stranger(_));
    if !core.callers.sessions.has_room_for(&caller) {
        return is_known.then_some(connection);
    }
    let session = ServedSession::new(core, caller, connection.into_link(is_known));
    // Without a thread the session is dropped, which closes it.
    let stack = core.image.lifecycle.stack_size();
    let _ = crate::spawn_with_stack("donjon-session", stack, move || session.serve(&binding));
    None
}

/// The owner sends it again after each unlock, which must work while no change can be stored.
fn endorse(store: &Store, endorsement: Signed<Endorsement>) -> Result<(), Fault> {
    let (old, new) = (store.value::<Option<Signed<Endorsement>>>(ENDORSEMENT)?, Some(endorsement));
    if encode(&old) == encode(&new) {
        return Ok(());
    }
    store.commit(|change| {
        change.set(ENDORSEMENT, &new);
        Ok(())
    })
}

struct ServedSession {
    core: &'static Core,
    link: Arc<TlsLink>,
    caller: Principal,
    requests: RequestReader,
    has_asked_for_direct: bool,
}

impl ServedSession {
    fn new(core: &'static Core, caller: Principal, link: Arc<TlsLink>) -> Self {
        let allowance = core.callers.sessions.add(&caller, &link);
        // The owner's requests are not rationed, so that calls that hang cannot keep a fix out.
        let is_rationed = !matches!(caller, Principal::Owner(_));
        let requests = RequestReader::new(link.clone(), allowance, is_rationed);
        Self { core, link, caller, requests, has_asked_for_direct: false }
    }

    fn serve(mut self, binding: &Binding) {
        Requester::serve(self.link.clone());
        if let Err(fault) = self.greet(binding).and_then(|()| self.answer_requests()) {
            self.requests.refuse(fault);
        }
    }

    fn greet(&self, binding: &Binding) -> Result<(), Fault> {
        let Core { identity, state, cluster, callers, .. } = self.core;
        if state.is_aborting() {
            return Err(Fault::interrupted("the enclave is ending"));
        }
        let attestation = self.core.attester.attest(binding)?;
        let endorsement = state.open_store().map_or(Ok(None), |it| it.value(ENDORSEMENT))?;
        let is_key_user =
            !identity.kind.runs_code() && !matches!(self.caller, Principal::Stranger(_));
        let is_owner = matches!(self.caller, Principal::Owner(_));
        let sees_roster = is_owner || is_key_user && cluster.roster().is_some();
        let (roster, ledger) =
            (sees_roster.then(|| cluster.signed_roster()).flatten(), is_owner.then_some(true));
        let direct = callers.directs.is_offered(&self.caller, &self.link).then_some(true);
        let key_usage = (!identity.kind.runs_code()).then_some(true);
        let operations = Some(true);
        let hello =
            Hello { attestation, endorsement, roster, direct, ledger, key_usage, operations };
        self.link.send(0, Answer::Hello(hello.into()));

        let Principal::Stranger(key) = &self.caller else { return Ok(()) };
        self.core.logs.note(&self.caller, "connect", &key.to_string(), false);
        state.store()?;
        Err(Fault::refused("this caller has no grant, or its grant was revoked"))
    }

    fn answer_requests(&mut self) -> Result<(), Fault> {
        while let Some((Envelope { id, body }, reservation)) = self.requests.next_request()? {
            match self.admit(&body).and_then(|()| self.handle(id, body, reservation)) {
                Ok(Some(answer)) => self.link.send(id, answer),
                Ok(None) => {}
                Err(fault) => self.link.send(id, Answer::Fault(fault)),
            }
        }
        Ok(())
    }

    /// Checks a request against the permission table, and notes it in the audit log.
    fn admit(&self, request: &Request) -> Result<(), Fault> {
        let Core { logs, state, cluster, callers, .. } = self.core;
        let rule = access::rule(request);
        let verdict = callers.access.check(&self.caller, &rule, || cluster.roster().is_some());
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
            return logs.note_ahead(state.store()?, &self.caller, rule.operation, rule.target);
        }
        if verdict.is_err() || !(routine || matches!(request, Request::Key(_))) {
            logs.note(&self.caller, rule.operation, rule.target, verdict.is_ok());
        }
        verdict
    }

    /// Returns the answer, or `None` if the request is answered in another way.
    fn handle(
        &mut self,
        id: u64,
        request: Request,
        reservation: Reservation,
    ) -> Result<Option<Answer>, Fault> {
        let (core, client) = (self.core, &mut self.requests);
        let Core { logs, state, callers, flusher, deployer, supervision, .. } = core;
        let answer = match request {
            Request::Call { function, arguments, receipt } => {
                return self.call(id, function, arguments, receipt, reservation).map(|()| None);
            }
            Request::Run { size, arguments, receipt, fetch } => {
                let options = RunOptions { arguments, wants_receipt: receipt, fetch };
                let ended = run::serve(core, client, id, size, &options);
                core.shutdown.abort(ended.err().unwrap_or(Fault::failed("the client has gone")))
            }
            Request::Direct(key) => {
                // A session may ask only once, because Linux limits the descriptors that one user
                // has sent and nobody has received.
                let is_again = std::mem::replace(&mut self.has_asked_for_direct, true);
                if is_again || !callers.directs.is_offered(&self.caller, &self.link) {
                    client.refuse(Fault::refused("this session has no direct connection to get"));
                    self.link.close();
                    return Ok(None);
                }
                Answer::Direct(callers.directs.open(&self.caller, &self.link, key)?)
            }
            Request::Key(request) => Answer::Key(self.use_key(request)?),
            Request::Image(message) => {
                let _boot = state.hold_boot()?;
                Answer::Image(core.image.commands()?.command(&message)?.into())
            }
            Request::Cluster(request) => match replica::serve(core, request)? {
                answer @ ClusterAnswer::Restarting => {
                    supervision.prepare_restart().restart(client, id, Answer::Cluster(answer));
                    return Ok(None);
                }
                answer => Answer::Cluster(answer),
            },
            Request::Deploy { size, plan } => {
                flusher.flush_audit();
                return deployer.deploy(client, id, size, *plan.unwrap_or_default()).map(|()| None);
            }
            Request::Rollback { with_data } => {
                flusher.flush_audit();
                return deployer.roll_back(client, id, with_data).map(|()| None);
            }
            Request::Restart => {
                state.store().and(state.require_workload())?;
                flusher.flush_audit();
                supervision.prepare_restart().restart(client, id, Answer::Done);
                return Ok(None);
            }
            Request::Exec(exec) => {
                flusher.flush_audit();
                return exec::serve(core, client, id, exec).map(|()| None);
            }
            Request::Inspect { .. } => Answer::Report(deployer.report()?.into()),
            Request::Backup(_) => backup::serve(core, &self.link, id).map(|()| Answer::Done)?,
            Request::Status { seen, booted } => Answer::Status(status::serve(core, seen, booted)?),
            Request::Unlock(keys) => core.unlocker.by_owner(*keys).map(|()| Answer::Done)?,
            Request::Endorse(endorsement) => {
                endorse(state.store()?, endorsement).map(|()| Answer::Done)?
            }
            Request::Logs(LogView::Crash, _) => {
                output_log::send_crash_dump(state.store()?, &self.link, id)
                    .map(|()| Answer::Done)?
            }
            Request::Logs(view, filter) => {
                let (store, follows) = (state.store()?, view == LogView::Follow);
                core.output.drain();
                return logs.output.send(store, &self.link, id, filter, follows).map(|()| None);
            }
            Request::Audit => {
                callers.directs.count_calls();
                let send = |batch| self.link.stream(id, Answer::AuditBatch(batch));
                Answer::AuditEnd(core.attester.sign(&logs.audit.read(state.store()?, send)?))
            }
            Request::Grant(grant) => callers.grant(state.store()?, grant).map(|()| Answer::Done)?,
            Request::Revoke(name) => {
                callers.revoke(state.store()?, &name).map(|()| Answer::Done)?
            }
            Request::Grants => state.store().map(|_| Answer::Grants(callers.access.grants()))?,
            // These are the rest of an upload whose deploy has failed.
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

    /// The request is noted only once it is known whether its key exists. Otherwise made-up labels
    /// would fill the audit log's batch, and real ones would be counted as `*`.
    fn use_key(&self, request: KeyRequest) -> Result<KeyAnswer, Fault> {
        let (Core { identity, image, logs, state, callers, .. }, caller) =
            (self.core, &self.caller);
        state.wait_until_booted()?;
        let rule = access::key_rule(&request);
        let (operation, label) = (rule.operation, rule.target.to_owned());
        let is_owners_change = matches!(caller, Principal::Owner(_))
            && !matches!(request, KeyRequest::Sign { .. } | KeyRequest::Decrypt { .. });
        let is_noted = Cell::new(false);
        let user = KeyUser {
            sees: &|label| callers.access.sees(caller, label),
            record_use: &|| {
                if is_owners_change {
                    return Ok(());
                }
                is_noted.set(true);
                logs.note_ahead(state.store()?, caller, operation, &label)
            },
        };
        let answer = image.keys().and_then(|keys| keys.key(request, &user));
        if is_noted.get() {
            return answer;
        }
        let target = match &answer {
            Ok(KeyAnswer::Key(None)) | Err(Fault { kind: FaultKind::Missing, .. }) => "*",
            _ if identity.kind.runs_code() => "*",
            _ => &label,
        };
        logs.note(caller, operation, target, true);
        answer
    }

    fn call(
        &self,
        id: u64,
        function: String,
        arguments: Value,
        receipt: bool,
        reservation: Reservation,
    ) -> Result<(), Fault> {
        let Core { identity, image, logs, attester, callers, deployed, .. } = self.core;
        let Value::List(arguments) = arguments else {
            return Err(Fault::failed("the arguments of a call are a list"));
        };
        let _boot = deployed.wait_until_callable()?;
        let receipt = receipt.then(|| {
            let contents = deployed.merged_contents();
            vec![
                (Subject::Code, contents.code_digest()),
                (Subject::Given, contents.given_digest()),
                (Subject::Arguments, call_digest(&function, &arguments)),
            ]
        });
        let may_run_code = matches!(self.caller, Principal::Owner(_)) && identity.pin.is_none();
        let own_code_only = !callers.access.names_module(&self.caller, &function);
        let link = self.link.clone();
        // The image may still refuse such a call, and that refusal belongs in the audit log.
        let unchecked = own_code_only.then(|| (self.caller.clone(), function.clone()));
        let responder = Responder::new(move |result| {
            if let (Err(Fault { kind: FaultKind::Refused, .. }), Some((caller, function))) =
                (&result, unchecked)
            {
                logs.note(&caller, "call", &function, false);
            }
            let answer = result.map_or_else(Answer::Fault, |value| {
                let receipt = receipt.map(|mut subjects| {
                    subjects.push((Subject::Output, result_digest(&value)));
                    attester.signer.receipt(Action::Call, subjects)
                });
                Answer::Returned(value, receipt)
            });
            link.send(id, answer);
            link.release_when_flushed(reservation);
        });
        let timeout = identity.limits.timeout;
        image.call(
            Invocation { function, arguments, may_run_code, timeout, own_code_only },
            responder,
        );
        Ok(())
    }
}

impl Drop for ServedSession {
    fn drop(&mut self) {
        self.core.callers.end_session(&self.caller, &self.link);
    }
}
