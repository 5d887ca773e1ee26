//! What every operation works with: the home folder, the owner's key, and the user.

use std::cell::OnceCell;
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::Result;
use donjon_admin::{Enclave, Opening, owner_key};
use donjon_local_files::{Home, Turn};
use donjon_protocol::crypto::Secret;
use donjon_protocol::encoding::Stored;
use donjon_protocol::identity::Name;
use donjon_session::host_client::HostClient;
use donjon_session::record::Record;
use donjon_session::{Address, Error, Session};

use crate::Console;

#[derive(Clone)]
pub struct Owner {
    pub home: Home,
    /// The `donjon` command, which is the launcher of enclaves on this machine.
    pub(crate) launcher: PathBuf,
    pub(crate) console: Rc<dyn Console>,
    key: Rc<OnceCell<Secret>>,
    is_impatient: bool,
    is_step: bool,
}

impl Owner {
    /// `launcher` is the path of a `donjon` command of this same version.
    pub fn new(home: Home, launcher: PathBuf, console: impl Console + 'static) -> Self {
        let (console, key) = (Rc::new(console), Rc::default());
        Self { home, launcher, console, key, is_impatient: false, is_step: false }
    }

    /// For an operation that is only a step of another, so that its result is not the final one.
    pub(crate) fn for_step(&self) -> Self {
        Self { is_step: true, ..self.clone() }
    }

    /// Gives up on a host that stalls. Work under a cluster's lock needs that, or one replica's
    /// host could keep the lock held for good.
    pub fn impatient(&self) -> Self {
        Self { is_impatient: true, ..self.clone() }
    }

    pub fn owner_key(&self) -> donjon_session::Result<Secret> {
        if let Some(key) = self.key.get() {
            return Ok(key.clone());
        }
        let key = owner_key::load_or_make(&self.home, || {
            self.console.passphrase().map_err(|error| Error::Input(error.to_string()))
        })?;
        Ok(self.key.get_or_init(|| key).clone())
    }

    pub fn enclave(&self, name: &Name) -> Result<Enclave> {
        self.enclave_with(name, Record::require(&self.home, name)?)
    }

    pub fn enclave_with(&self, name: &Name, record: Record) -> Result<Enclave> {
        let enclave = Enclave::new(&self.home, name, record, || self.owner_key())?;
        Ok(if self.is_impatient { enclave.impatient() } else { enclave })
    }

    pub fn host_client(&self, address: &Address) -> Result<HostClient> {
        let host_client = HostClient::connect(address)?;
        Ok(if self.is_impatient { host_client.impatient()? } else { host_client })
    }

    /// Waits until no other command is changing the enclave, and keeps them out from then on.
    pub fn turn(&self, name: &Name) -> Result<Turn> {
        let waiting = || self.notice(format!("waiting for another command on `{name}` to end"));
        Ok(Turn::take(&self.home, name, waiting)?)
    }

    /// For work that can be repeated, and need not keep other commands out. If it fails while another
    /// command is changing the enclave, it is repeated once that command has ended.
    pub fn repeating<T>(&self, name: &Name, work: impl Fn() -> Result<T>) -> Result<T> {
        let record = || Record::load(&self.home, name).ok().flatten().map(|it| it.to_stored());
        let (was_busy, before) = (Turn::is_taken(&self.home, name), record());
        work().or_else(|error| {
            if !was_busy && !Turn::is_taken(&self.home, name) && record() == before {
                return Err(error);
            }
            let _turn = self.turn(name)?;
            work()
        })
    }

    /// A session, for work that need not keep other commands out.
    pub fn open(&self, name: &Name) -> Result<(Enclave, Session)> {
        self.repeating(name, || {
            let mut enclave = self.enclave(name)?;
            let session = enclave.open(Opening::Never)?;
            Ok((enclave, session))
        })
    }

    pub fn notice(&self, text: impl AsRef<str>) {
        self.console.notice(text.as_ref());
    }

    /// Tells the user what has come up about the enclave's coordinator.
    pub fn pass_on_cautions(&self, enclave: &mut Enclave) {
        enclave.cautions.drain(..).for_each(|it| self.notice(it));
    }

    pub fn announce(&self, name: &Name, event: &str, session: &Session) -> Result<()> {
        self.console.announce(name, event, session.attested(), !self.is_step)
    }

    pub(crate) fn while_waiting<T>(&self, what: &str, work: impl FnOnce() -> T) -> T {
        self.while_waiting_for(|| what.into(), work)
    }

    /// For a wait in which what is waited for changes.
    pub(crate) fn while_waiting_for<T>(
        &self,
        what: impl Fn() -> String + Sync,
        work: impl FnOnce() -> T,
    ) -> T {
        let (mut work, mut result) = (Some(work), None);
        self.console.while_waiting(&what, &mut || result = work.take().map(|work| work()));
        result.expect("the console has run the work once")
    }
}
