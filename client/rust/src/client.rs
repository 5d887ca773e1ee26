//! A program's attested connection to one enclave, which is made again after a restart.

use std::path::Path;
use std::time::Duration;

use donjon_admin::workload::{CodeKind, Workload};
use donjon_admin::{Enclave, Opening, cluster, local_token};
use donjon_local_files::Home;
use donjon_protocol::crypto::Secret;
use donjon_protocol::encoding::Bytes;
use donjon_protocol::fault::Fault;
use donjon_protocol::identity::Name;
use donjon_protocol::keys::{KeyInfo, KeyType, Material, Padding, SecretBytes};
use donjon_protocol::receipt::Receipt;
use donjon_protocol::session::{Answer, MAX_MESSAGE, Request};
use donjon_protocol::text::Escaped;
use donjon_protocol::value::Value;
use donjon_session::document::{Document, DocumentBody};
use donjon_session::pool::{PoolRules, Retries, SessionPool, attribute_error};
use donjon_session::record::{Location, Record};
use donjon_session::{Caller, Error, Result, Session};
use donjon_verifier::Attested;

use crate::Options;

const POOL_RULES: PoolRules =
    PoolRules { max_sessions: 1, checks_for_fork: true, probe_limit: Some(MAX_MESSAGE) };
/// For a request that changes nothing.
const RETRIES: usize = 2;

/// Calls an enclave's functions, uses its keys and, for its owner, deploys to it.
///
/// Each connection is attested before anything is sent. A call or a change that is interrupted is
/// not sent again, because it may have taken effect. The next request connects anew. Give each
/// thread a client of its own.
///
/// ```no_run
/// use donjon_client::{Client, Options};
///
/// # fn main() -> donjon_client::Result<()> {
/// let mut owner = Options::as_owner("counter").policy("policy.toml").connect()?;
/// owner.deploy(&["counter.so"])?;
///
/// let mut caller = Client::connect("counter")?;
/// println!("{:?}", caller.call("increment", [5.into()])?);
///
/// let (_count, receipt) = caller.call_with_receipt("return", [])?;
/// println!("{}", receipt.to_json());
/// # Ok(())
/// # }
/// ```
pub struct Client {
    role: ClientRole,
    timeout: Option<Duration>,
    pool: SessionPool,
}

pub(crate) enum ClientRole {
    Caller(Caller),
    Owner(Home, Enclave),
}

impl ClientRole {
    fn connect(&mut self) -> Result<Session> {
        match self {
            Self::Caller(caller) => caller.connect(),
            Self::Owner(_, enclave) => enclave.open(Opening::Never),
        }
    }
}

/// A program that links this library, in its role as the owner of a cluster.
struct LibraryOwner {
    home: Home,
    key: Secret,
}

impl cluster::ClusterOwner for LibraryOwner {
    fn home(&self) -> &Home {
        &self.home
    }

    fn enclave(&self, name: &Name) -> Result<Enclave> {
        Enclave::new(&self.home, name, Record::require(&self.home, name)?, || Ok(self.key.clone()))
    }
}

impl Client {
    /// As a caller, with the token that this machine has for `name`. [`Options`] has other ways.
    pub fn connect(name: &str) -> Result<Self> {
        Options::as_caller(name).connect()
    }

    pub(crate) fn new(role: ClientRole, timeout: Option<Duration>) -> Result<Self> {
        let mut client = Self { role, timeout, pool: SessionPool::new(POOL_RULES) };
        client.with_session(|_| Ok(()))?;
        Ok(client)
    }

    /// What the enclave has proved about itself. Its `proof` says whether hardware vouches for it.
    pub fn attested(&mut self) -> Result<Attested> {
        self.with_session(|session| Ok(session.attested().clone()))
    }

    pub fn call(&mut self, function: &str, arguments: impl Into<Vec<Value>>) -> Result<Value> {
        let timeout = self.timeout;
        self.with_session(
            |session| Ok(call(session, function, arguments.into(), false, timeout)?.0),
        )
    }

    /// `donjon verify` checks the receipt, once it is saved with [`Document::to_json`].
    pub fn call_with_receipt(
        &mut self,
        function: &str,
        arguments: impl Into<Vec<Value>>,
    ) -> Result<(Value, Document)> {
        let timeout = self.timeout;
        self.with_session(|session| {
            let (value, receipt) = call(session, function, arguments.into(), true, timeout)?;
            let body = DocumentBody::Receipt(receipt.ok_or_else(Error::unexpected)?);
            Ok((value, Document { evidence: session.evidence().clone(), body }))
        })
    }

    /// Deploys shared libraries, Lua scripts or Erlang code, each with its dependencies. Returns
    /// once they are sealed and can be called.
    pub fn deploy(&mut self, files: &[impl AsRef<Path>]) -> Result<()> {
        let (identity, mut workload) = (self.attested()?.identity, Workload::default());
        for path in files.iter().map(AsRef::as_ref) {
            let (kind, shown) = (CodeKind::of(path)?, path.to_string_lossy());
            let unfit = |why: String| Err(Error::Input(format!("{} {why}", Escaped(&shown))));
            match kind {
                _ if kind.image() != identity.kind => {
                    unfit(format!("is for a {} enclave, not a {} one", kind.image(), identity.kind))
                }
                CodeKind::Library => workload.add_library(path, identity.limits.memory),
                CodeKind::Sites => unfit("is deployed with the `donjon` command".into()),
                CodeKind::Escript => unfit("is an escript, which is for `donjon run`".into()),
                _ => workload.add_code(path, identity.limits.memory),
            }?;
        }
        self.deploy_workload(&workload)
    }

    fn deploy_workload(&mut self, workload: &Workload) -> Result<()> {
        let session = self.pool.take().map_or_else(|| self.role.connect(), |idle| Ok(*idle))?;
        let ClientRole::Owner(home, enclave) = &mut self.role else {
            return Err(Fault::refused("only the owner may deploy; connect as the owner").into());
        };
        let mut session = enclave.deploy(session, workload, |_| {})?;
        if let Location::Local { .. } = enclave.record.place {
            local_token::extend(home, enclave, &mut session, workload)?;
        }
        self.pool.add(session.into());
        Ok(())
    }

    /// For the owner: records the current version of the sealed state, so that the host cannot roll
    /// it back past this point unnoticed. Connecting, deploying and changing keys do this
    /// automatically.
    pub fn checkpoint(&mut self) -> Result<()> {
        let ClientRole::Owner(_, enclave) = &self.role else { return Ok(()) };
        let enclave = enclave.clone();
        self.with_session(|session| enclave.confirm(session, false).map(drop))
    }

    /// The keys that this client may see.
    pub fn keys(&mut self) -> Result<Vec<KeyInfo>> {
        self.repeating(Session::keys)
    }

    pub fn key(&mut self, label: &str) -> Result<KeyInfo> {
        self.repeating(|session| session.key_info(label))
    }

    /// PKCS#1 v1.5 or DER ECDSA over the message's SHA-256, or Ed25519 over the message.
    pub fn sign(&mut self, label: &str, message: &[u8]) -> Result<Vec<u8>> {
        let key = self.key(label)?;
        self.repeating(|session| session.sign_message(&key, message))
    }

    /// RSA-OAEP with SHA-256.
    pub fn decrypt(&mut self, label: &str, ciphertext: &[u8]) -> Result<SecretBytes> {
        self.repeating(|session| session.decrypt(label, Padding::default(), ciphertext))
    }

    pub fn generate_key(&mut self, label: &str, key_type: KeyType) -> Result<KeyInfo> {
        self.change_key(|session| session.generate_key(label, key_type))
    }

    /// `chain` is the key's certificates in DER, its own first.
    pub fn import_key(&mut self, label: &str, key: Material, chain: Vec<Bytes>) -> Result<KeyInfo> {
        self.change_key(|session| session.import_key(label, key, chain))
    }

    pub fn delete_key(&mut self, label: &str) -> Result<KeyInfo> {
        self.change_key(|session| session.delete_key(label))
    }

    fn change_key(
        &mut self,
        change: impl FnOnce(&mut Session) -> Result<KeyInfo>,
    ) -> Result<KeyInfo> {
        let Some((owner, name)) = self.as_owner() else { return self.in_session(change) };
        cluster::change(&owner, &name, |chosen| {
            if cluster::replicas(&owner, &name)?.is_none() {
                let key = self.in_session(change)?;
                return self.checkpoint().map(|()| key);
            }
            let mut replica = match &self.role {
                ClientRole::Owner(_, own) if own.name == *chosen => own.clone(),
                _ => cluster::ClusterOwner::enclave(&owner, chosen)?,
            }
            .impatient();
            let mut session = replica.open(Opening::Never)?;
            let key = change(&mut session)?;
            replica.confirm(&mut session, false).map(|_| key)
        })
    }

    fn as_owner(&self) -> Option<(LibraryOwner, Name)> {
        let ClientRole::Owner(home, enclave) = &self.role else { return None };
        let owner = LibraryOwner { home: home.clone(), key: enclave.key().clone() };
        enclave.is_owned().then(|| (owner, enclave.name.clone()))
    }

    /// For all else that a [`Session`] can do, such as other paddings, logs and grants. The owner's
    /// changes to keys and grants are then noted as by [`Client::checkpoint`], and carried
    /// to the enclave's replicas.
    pub fn with_session<T>(&mut self, work: impl FnOnce(&mut Session) -> Result<T>) -> Result<T> {
        let mut has_changed = false;
        let result = self.in_session(|session| {
            session.has_changed = false;
            let result = work(session);
            has_changed = session.has_changed;
            result
        });
        let Some((owner, name)) = has_changed.then(|| self.as_owner()).flatten() else {
            return result;
        };
        let (confirmed, propagated) = (self.checkpoint(), cluster::propagate(&owner, &name));
        result.and_then(|value| propagated.and(confirmed).map(|()| value))
    }

    fn in_session<T>(&mut self, work: impl FnOnce(&mut Session) -> Result<T>) -> Result<T> {
        self.pool.run(|| self.role.connect(), |session| attribute_error(work(session)))
    }

    /// For work that changes nothing, and so may be done again after an interruption.
    fn repeating<T>(&mut self, work: impl Fn(&mut Session) -> Result<T>) -> Result<T> {
        let mut retries = Retries::at_most(RETRIES);
        loop {
            let result = self.with_session(&work);
            if !retries.allow(&result) {
                return result;
            }
        }
    }
}

fn call(
    session: &mut Session,
    function: &str,
    arguments: Vec<Value>,
    receipt: bool,
    timeout: Option<Duration>,
) -> Result<(Value, Option<Receipt>)> {
    let Some(timeout) = timeout else { return session.call(function, arguments, receipt) };
    let (function, arguments) = (function.into(), Value::List(arguments));
    let id = session.submit(Request::Call { function, arguments, receipt })?;
    match session.poll(timeout)? {
        None => Err(Fault::limit(format!("no answer in {timeout:?}; the call may go on")).into()),
        Some((of, Ok(Answer::Returned(value, receipt)))) if of == id => Ok((value, receipt)),
        Some((_, answer)) => answer.and(Err(Error::unexpected())),
    }
}
