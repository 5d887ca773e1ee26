//! Receiving workloads, sealing them, and bringing them up again after a restart.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc;
use std::time::Duration;

use donjon_protocol::encoding::decode;
use donjon_protocol::fault::Fault;
use donjon_protocol::identity::Identity;
use donjon_protocol::session::{Answer, Request};
use donjon_protocol::text::Size;
use donjon_protocol::workload::{Contents, Inventory, Part};
use minicbor::{Decode, Encode};

use crate::session::Session;
use crate::store::{Change, Encoded, Store};
use crate::{Deployment, Enclave};

const LEDGER: &str = "deployments";
/// How long a new release may take to boot before it gives way to the one before.
const BOOT_LIMIT: Duration = Duration::from_secs(120);

#[derive(Default, Encode, Decode)]
struct Ledger {
    #[n(0)]
    last_id: u64,
    #[n(1)]
    current: Vec<Deployment>,
    /// A release that has yet to show that it boots.
    #[n(2)]
    candidate: Option<Deployment>,
    #[n(3)]
    candidate_tried: bool,
}

impl Ledger {
    fn edit<T>(
        store: &Store,
        edit: impl FnOnce(&mut Self, &mut Change) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        store.commit(|change| {
            let mut ledger = change.value(LEDGER)?;
            let result = edit(&mut ledger, change)?;
            change.set(LEDGER, &ledger);
            Ok(result)
        })
    }

    fn adopt(&mut self, change: &mut Change, deployment: Deployment) {
        let replaced = |older: &mut Deployment| deployment.contents.replaces(&older.contents);
        self.current.extract_if(.., replaced).for_each(|older| change.remove(&journal(older.id)));
        self.current.push(deployment);
    }

    fn is_candidate(&self, deployment: &Deployment) -> bool {
        self.candidate.as_ref().is_some_and(|it| it.id == deployment.id)
    }

    fn drop_candidate(&mut self, change: &mut Change) {
        self.candidate_tried = false;
        if let Some(candidate) = self.candidate.take() {
            change.remove(&journal(candidate.id));
        }
    }
}

fn journal(id: u64) -> String {
    format!("workload-{id}")
}

/// The parts of a workload as they come off a session, checked and hashed.
pub struct Upload<'a> {
    session: &'a mut Session,
    inventory: Inventory,
    bytes_left: u64,
}

impl<'a> Upload<'a> {
    pub fn accept(session: &'a mut Session, id: u64, size: u64) -> Result<Self, Fault> {
        let memory = session.enclave.identity.limits.memory;
        if size > memory {
            return Err(Fault::limit(format!(
                "the workload takes {}, over the memory limit of {}; raise it with --memory",
                Size(size),
                Size(memory)
            )));
        }
        session.link.send(id, Answer::Done);
        Ok(Self { session, inventory: Inventory::default(), bytes_left: size })
    }

    pub fn finish(self) -> Result<Contents, Fault> {
        let contents = self.inventory.finish()?;
        check_pin(&self.session.enclave.identity, &contents)?;
        Ok(contents)
    }

    fn receive(&mut self) -> Result<Option<Vec<Part>>, Fault> {
        let parts = match self.session.next_request()?.map(|(request, _)| request.body) {
            Some(Request::Parts(parts)) => parts,
            Some(Request::End) => return Ok(None),
            _ => return Err(Fault::failed("the workload broke off")),
        };
        for part in &parts {
            self.inventory.add(part)?;
            if let Part::Data(bytes) = part {
                self.bytes_left = (self.bytes_left.checked_sub(bytes.len() as u64))
                    .ok_or(Fault::failed("the workload is larger than was announced"))?;
            }
        }
        Ok(Some(parts))
    }
}

impl Iterator for Upload<'_> {
    type Item = Result<Vec<Part>, Fault>;

    fn next(&mut self) -> Option<Self::Item> {
        self.receive().transpose()
    }
}

/// Variables and files are shut out too, since either can carry code.
fn check_pin(identity: &Identity, contents: &Contents) -> Result<(), Fault> {
    match &identity.pin {
        Some(pin) if pin.code != contents.code_digest() => {
            Err(Fault::refused("this enclave is pinned to other code"))
        }
        Some(_) if !contents.files.is_empty() || !contents.variables.is_empty() => {
            Err(Fault::refused("a pinned enclave takes no --env and no --file"))
        }
        _ => Ok(()),
    }
}

pub fn deploy(session: &mut Session, id: u64, size: u64) -> Result<(), Fault> {
    let (enclave, link) = (session.enclave, session.link.clone());
    let store = enclave.store()?;
    let _one_at_a_time = enclave.deploying.lock();
    let ledger: Ledger = store.value(LEDGER)?;
    if enclave.identity.pin.is_some() && !ledger.current.is_empty() {
        return Err(Fault::refused("this enclave is pinned and has its code; it takes no more"));
    }

    let uploading = enclave.uploading.lock();
    let mut draft = store.draft()?;
    let mut upload = Upload::accept(session, id, size)?;
    let mut names = BTreeSet::new();
    for parts in upload.by_ref() {
        let parts = parts?;
        names.extend(parts.iter().filter_map(Part::name_in_data).map(String::from));
        draft.push(Encoded(parts))?;
    }
    let deployment = Deployment { id: ledger.last_id + 1, contents: upload.finish()? };
    let number = deployment.id;
    let deployed = |restarting| Answer::Deployed { deployment: number, restarting };

    if deployment.contents.has_release() {
        enclave.check_names_are_free(&names)?;
        let restart = enclave.prepare_restart();
        Ledger::edit(store, |ledger, change| {
            ledger.last_id = number;
            ledger.drop_candidate(change);
            ledger.candidate = Some(deployment);
            change.install(&journal(number), draft)
        })?;
        session.restart(restart, id, deployed(true));
        return Ok(());
    }
    drop(uploading);
    let held = enclave.hold_boot()?;
    enclave.check_names_are_free(&names)?;
    let boot = enclave.boot_number();
    let unpacked = enclave.image.unpack(number, &mut parts_of(draft.read()));
    let loaded = unpacked.and_then(|()| enclave.image.load(&deployment));
    enclave.image.discard(number);
    if loaded.is_err() {
        let taken_back = take_back_files(enclave, store, names);
        taken_back.unwrap_or_else(|fault| enclave.remark(&fault.message));
    }
    drop(held);
    loaded?;
    let restart = enclave.prepare_restart();
    let current = Ledger::edit(store, |ledger, change| {
        ledger.last_id = number;
        ledger.adopt(change, deployment);
        change.install(&journal(number), draft).map(|()| ledger.current.clone())
    })?;
    *enclave.deployments.lock() = current;
    // A boot that began meanwhile has not seen this deployment.
    match enclave.image.wants_restart() || enclave.boot_number() != boot {
        true => session.restart(restart, id, deployed(true)),
        false => link.send(id, deployed(false)),
    }
    Ok(())
}

/// Removes the files of a rejected deployment, and puts back those that they have replaced.
fn take_back_files(enclave: &Enclave, store: &Store, names: BTreeSet<String>) -> Result<(), Fault> {
    let mut earlier = BTreeMap::<String, Vec<u8>>::new();
    let ids = Vec::from_iter(enclave.deployments.lock().iter().map(|it| it.id));
    for id in ids.into_iter().filter(|_| !names.is_empty()) {
        let mut open: Option<&mut Vec<u8>> = None;
        for parts in parts_of(store.read(&journal(id))) {
            for part in parts? {
                match (&part, part.name_in_data().filter(|name| names.contains(*name))) {
                    (Part::Data(bytes), _) => {
                        open.iter_mut().for_each(|it| it.extend(bytes.iter()))
                    }
                    (_, Some(name)) => {
                        open = Some(earlier.entry(name.into()).and_modify(Vec::clear).or_default());
                    }
                    _ => open = None,
                }
            }
        }
    }
    names.iter().filter(|name| !earlier.contains_key(*name)).for_each(|it| enclave.withdraw(it));
    earlier.into_iter().try_for_each(|(name, bytes)| enclave.provide(&name, bytes))
}

/// The bytes of the newest deployment, where that is one file.
pub fn newest_file(enclave: &Enclave) -> Result<Vec<u8>, Fault> {
    let id = enclave.deployments.lock().last().ok_or(Fault::missing("nothing is deployed"))?.id;
    let mut file = Vec::new();
    for parts in parts_of(enclave.store()?.read(&journal(id))) {
        for part in parts? {
            if let Part::Data(bytes) = part {
                file.extend_from_slice(&bytes);
            }
        }
    }
    Ok(file)
}

fn parts_of(
    records: impl Iterator<Item = Result<Vec<u8>, Fault>>,
) -> impl Iterator<Item = Result<Vec<Part>, Fault>> {
    records.map(|record| decode(&record?).map_err(Fault::state))
}

/// What one boot brings up.
pub enum Boot {
    /// A new release, which has one try.
    Trial(Deployment),
    Resume(Vec<Deployment>),
}

impl Boot {
    /// The candidate if it has not had its try, and else what ran before.
    pub fn plan(enclave: &Enclave, store: &Store) -> Result<Self, Fault> {
        let Ledger { current, candidate, candidate_tried, .. } = store.value(LEDGER)?;
        let Some(candidate) = candidate else { return Ok(Self::Resume(current)) };
        if !candidate_tried {
            Ledger::edit(store, |ledger, _| {
                ledger.candidate_tried |= ledger.is_candidate(&candidate);
                Ok(())
            })?;
            return Ok(Self::Trial(candidate));
        }
        enclave.remark("the new release did not boot, and gives way to what ran before");
        // If this cannot be written, the next boot comes to the same conclusion.
        let _ = Ledger::edit(store, |ledger, change| {
            if ledger.is_candidate(&candidate) {
                ledger.drop_candidate(change);
            }
            Ok(())
        });
        Ok(Self::Resume(current))
    }

    pub fn carry_out(self, enclave: &'static Enclave, store: &Store) -> Result<(), Fault> {
        let candidate = match self {
            Self::Resume(deployments) => {
                return enclave.given.during_boot(true, || boot(enclave, store, deployments));
            }
            Self::Trial(candidate) => candidate,
        };
        let (_trial, ended) = mpsc::channel::<()>();
        crate::spawn("donjon-trial", move || {
            if ended.recv_timeout(BOOT_LIMIT) == Err(mpsc::RecvTimeoutError::Timeout) {
                let why = format!("the release did not boot within {BOOT_LIMIT:?}");
                enclave.kill_workload(Fault::interrupted(why));
            }
        })?;
        let booted =
            enclave.given.during_boot(false, || boot(enclave, store, vec![candidate.clone()]));
        let adopted = booted.and_then(|()| {
            Ledger::edit(store, |ledger, change| {
                if ledger.is_candidate(&candidate) {
                    (ledger.candidate, ledger.candidate_tried) = (None, false);
                    ledger.adopt(change, candidate);
                }
                Ok(())
            })
        });
        adopted.inspect_err(|fault| enclave.kill_workload(fault.clone()))
    }
}

fn boot(enclave: &Enclave, store: &Store, deployments: Vec<Deployment>) -> Result<(), Fault> {
    for deployment in &deployments {
        check_pin(&enclave.identity, &deployment.contents)?;
        let mut parts = parts_of(store.read(&journal(deployment.id)));
        if enclave.lowest_cpusvn().is_none() {
            enclave.image.unpack(deployment.id, &mut parts)?;
            continue;
        }
        // The state may be forged, so the bytes are hashed again as they are laid out.
        let mut inventory = Inventory::default();
        let mut counted = parts.map(|batch| {
            let batch = batch?;
            batch.iter().try_for_each(|part| inventory.add(part)).map(|()| batch)
        });
        enclave.image.unpack(deployment.id, &mut counted)?;
        check_pin(&enclave.identity, &inventory.finish()?)?;
    }
    enclave.image.boot(&deployments)?;
    *enclave.deployments.lock() = deployments;
    Ok(())
}
