//! What the core asks of the image: configurations, keys, metrics, and stopping.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use donjon_core::{
    CodeLoader, CommandHandler, Core, CoreHandle, Deployment, Image, KeyHolder, KeyUser, Lifecycle,
    PartBatches, Unpacker,
};
use donjon_keystore::Keystore;
use donjon_protocol::crypto::Digest;
use donjon_protocol::encoding::{Bytes, Stored, decode, encode};
use donjon_protocol::fault::Fault;
use donjon_protocol::keys::{KeyAnswer, KeyRequest};
use donjon_protocol::sites::{CONFIGURATION_FILE, Configuration, SitesCommand};
use donjon_protocol::text::Escaped;
use donjon_protocol::workload::{Area, Part};
use parking_lot::{Condvar, Mutex};
use zeroize::Zeroizing;

use crate::pool::WorkerPool;
use crate::service::PreparedService;
use crate::sockets::{self, ListeningSocket};
use crate::{coalescing, credentials, tickets};

/// How often a configuration that did not come up at boot is tried again.
const RETRY: Duration = Duration::from_secs(1);

pub static IMAGE: Image = Image::new(&TERMINATOR)
    .with_loader(&TERMINATOR)
    .with_keys(&TERMINATOR)
    .with_commands(&TERMINATOR);

pub static TERMINATOR: Terminator = Terminator {
    core: CoreHandle::new(),
    booted: OnceLock::new(),
    unpacked: Mutex::new(BTreeMap::new()),
    state: Mutex::new(ServingState {
        configuration: None,
        service: None,
        listeners: Vec::new(),
        trouble: None,
    }),
    state_changed: Condvar::new(),
};

pub struct Terminator {
    core: CoreHandle,
    booted: OnceLock<TlsRuntime>,
    unpacked: Mutex<BTreeMap<u64, Arc<Configuration>>>,
    state: Mutex<ServingState>,
    state_changed: Condvar,
}

struct TlsRuntime {
    keystore: Keystore,
    pool: &'static WorkerPool,
}

struct ServingState {
    configuration: Option<Arc<Configuration>>,
    service: Option<Arc<PreparedService>>,
    listeners: Vec<ListeningSocket>,
    /// Why the configuration is not being served.
    trouble: Option<Fault>,
}

impl Terminator {
    fn booted(&self) -> Result<&TlsRuntime, Fault> {
        self.booted.get().ok_or_else(|| Fault::failed("the enclave has not booted"))
    }

    /// Every step that can fail comes before the workers get the new configuration.
    fn serve(
        &self,
        state: &mut ServingState,
        configuration: Arc<Configuration>,
    ) -> Result<(), Fault> {
        let TlsRuntime { keystore, pool } = self.booted()?;
        sockets::check(&configuration.reach(), self.core.get().identity)?;
        let service =
            Arc::new(PreparedService::new(&configuration, keystore, pool.capacity.connections)?);
        let listeners = sockets::listen(self.core.get(), &service.endpoints, &state.listeners)?;
        tickets::set_period(configuration.ticket_rotation);
        pool.serve(&service, &listeners);
        let (configuration, service) = (Some(configuration), Some(service));
        *state = ServingState { configuration, service, listeners, trouble: None };
        self.state_changed.notify_all();
        Ok(())
    }

    /// Prepares the configuration again, with the keys and ports as they are now.
    fn refresh(&self, state: &mut ServingState) {
        let Some(configuration) = state.configuration.clone() else { return };
        if let Err(fault) = self.serve(state, configuration)
            && state.trouble.replace(fault.clone()) != Some(fault.clone())
        {
            self.core.get().logs.remark(&format!("the configuration cannot be served: {fault}"));
            self.state_changed.notify_all();
        }
    }

    /// Rotates the ticket keys on time, and retries a configuration that could not be served, as
    /// when its port was taken at boot.
    pub fn run_maintenance(&self) -> ! {
        let mut state = self.state.lock();
        loop {
            if state.trouble.is_some() {
                self.refresh(&mut state);
            }
            let rotation = tickets::leaving_no_copy(tickets::rotate);
            match rotation.into_iter().chain(state.trouble.as_ref().map(|_| RETRY)).min() {
                Some(pause) => _ = self.state_changed.wait_for(&mut state, pause),
                None => self.state_changed.wait(&mut state),
            }
        }
    }

    fn unpacked(&self, deployment: &Deployment) -> Result<Arc<Configuration>, Fault> {
        self.unpacked.lock().remove(&deployment.id).ok_or_else(not_a_configuration)
    }
}

fn stored_chain(keystore: &Keystore, label: &str) -> Vec<Bytes> {
    keystore.describe(label).map_or(Vec::new(), |key| key.chain)
}

fn not_a_configuration() -> Fault {
    Fault::failed("a tls enclave takes one .toml file, with no --env and no --file")
}

impl Lifecycle for Terminator {
    fn attach(&self, core: &'static Core) {
        self.core.set(core);
    }

    /// A configuration that cannot be served does not fail the boot, since the owner must be able
    /// to replace it.
    fn boot(&self, deployments: &[Deployment]) -> Result<(), Fault> {
        let keystore = Keystore::open(self.core.get())?;
        let pool = WorkerPool::start(self.core.get()).map_err(Fault::host)?;
        self.booted.get_or_init(|| TlsRuntime { keystore, pool });
        let mut state = self.state.lock();
        state.configuration = deployments.last().map(|it| self.unpacked(it)).transpose()?;
        self.refresh(&mut state);
        Ok(())
    }

    /// Returns when the connections have drained, and so nothing is running.
    fn stop(&self) -> bool {
        // Held to the end, so that nothing opens the ports again.
        let mut state = self.state.lock();
        if let (Some(service), Some(booted)) = (state.service.take(), self.booted.get()) {
            state.listeners.clear();
            booted.pool.drain(service.timeouts.drain);
        }
        (state.configuration, state.trouble) = (None, None);
        false
    }
}

impl Unpacker for Terminator {
    fn unpack(&self, id: u64, parts: PartBatches) -> Result<(), Fault> {
        let mut bytes = Vec::new();
        for batch in parts {
            for part in batch? {
                match part {
                    Part::File(Area::Code, name) if name == CONFIGURATION_FILE => {}
                    Part::Data(data) => bytes.extend_from_slice(&data),
                    _ => return Err(not_a_configuration()),
                }
            }
        }
        let configuration = Configuration::from_stored(&bytes).map_err(Fault::failed)?;
        self.unpacked.lock().insert(id, configuration.into());
        Ok(())
    }

    fn discard(&self, id: u64) {
        self.unpacked.lock().remove(&id);
    }
}

impl CodeLoader for Terminator {
    fn load(&self, deployment: &Deployment) -> Result<(), Fault> {
        let (mut state, configuration) = (self.state.lock(), self.unpacked(deployment)?);
        let keystore = &self.booted()?.keystore;
        coalescing::check(&configuration, |label| stored_chain(keystore, label))?;
        self.serve(&mut state, configuration)
    }
}

impl CommandHandler for Terminator {
    fn command(&self, message: &[u8]) -> Result<Vec<u8>, Fault> {
        let TlsRuntime { keystore, pool } = self.booted()?;
        tickets::leaving_no_copy(|| match decode(message).map_err(Fault::failed)? {
            SitesCommand::Metrics => {
                let (mut metrics, state) = (pool.metrics(), self.state.lock());
                let limit = state.service.as_ref().map_or(0, |service| service.max_connections);
                metrics.push(("max_connections".into(), limit as u64));
                metrics.push(("listeners".into(), state.listeners.len() as u64));
                Ok(encode(&metrics))
            }
            SitesCommand::Check(configuration) => {
                coalescing::check(&configuration, |label| stored_chain(keystore, label))?;
                PreparedService::new(&configuration, keystore, pool.capacity.connections)?;
                Ok(Vec::new())
            }
            SitesCommand::StartFailure => Ok(encode(&self.state.lock().trouble)),
            SitesCommand::SeedTickets { seed, membership } => {
                let _state = self.state.lock();
                tickets::seed(&seed, membership);
                self.state_changed.notify_all();
                Ok(Vec::new())
            }
        })
    }
}

impl KeyHolder for Terminator {
    fn keys(&self) -> Result<Vec<(String, Digest)>, Fault> {
        self.booted()?.keystore.digests()
    }

    fn export_key(&self, label: &str) -> Result<Zeroizing<Vec<u8>>, Fault> {
        self.booted()?.keystore.export(label)
    }

    fn import_key(&self, exported: &[u8]) -> Result<(), Fault> {
        let mut state = self.state.lock();
        self.booted()?.keystore.import(exported).map(|()| self.refresh(&mut state))
    }

    fn key(&self, request: KeyRequest, user: &KeyUser) -> Result<KeyAnswer, Fault> {
        let keystore = &self.booted()?.keystore;
        let (KeyRequest::Delete(key) | KeyRequest::Certify(key, _)) = &request else {
            return keystore.serve(request, user);
        };
        // Once stored, a chain that cannot be served would take its site down at the next boot.
        if let KeyRequest::Certify(_, chain) = &request
            && let Some(leaf) = chain.first()
        {
            credentials::public_key(leaf, "the certificate")?;
        }
        let mut state = self.state.lock();
        let is_served = state.configuration.as_ref().is_some_and(|it| it.uses_key(&key.label));
        if is_served && matches!(request, KeyRequest::Delete(_)) {
            return Err(Fault::failed(format!(
                "the key `{}` is in use; first deploy a configuration without it",
                Escaped(&key.label)
            )));
        }
        // A configuration that fails the check already, as one deployed before the check existed
        // may, must still get its renewals.
        if let (KeyRequest::Certify(_, chain), Some(served)) = (&request, &state.configuration)
            && coalescing::check(served, |label| stored_chain(keystore, label)).is_ok()
        {
            coalescing::check(served, |label| match label == key.label {
                true => chain.clone(),
                false => stored_chain(keystore, label),
            })?;
        }
        let answer = keystore.serve(request, user)?;
        if is_served {
            self.refresh(&mut state);
        }
        Ok(answer)
    }
}
