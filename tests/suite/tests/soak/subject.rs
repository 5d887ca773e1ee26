//! One enclave of the soak, with a machine of its own.

use std::fmt;
use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use aws_lc_rs::signature::{self, UnparsedPublicKey, VerificationAlgorithm};
use donjon_admin::{Enclave, Opening};
use donjon_local_files::Home;
use donjon_protocol::crypto::Nonce;
use donjon_protocol::identity::Kind;
use donjon_protocol::keys::KeyInfo;
use donjon_protocol::session::Request;
use donjon_session::record::{Location, Record, Token};
use donjon_session::{KeyType, Session, Value};
use donjon_tests::{Machine, Outcome, eventually, free_port, is_alive};
use rustix::process::{Pid, Signal, kill_process};

use crate::Result;
use crate::deployables::{Deployables, SITE_KEY};

pub const NAME: &str = "subject";

/// What is killed during a run. A kill would hide a leak, so each image runs in each mode.
#[derive(Clone, Copy, PartialEq)]
pub enum KillMode {
    /// Its process lives throughout.
    Never,
    /// It is killed, and its launcher lives throughout.
    Enclave,
    /// It is killed with its launcher, or stopped.
    WithLauncher,
}

#[derive(Clone, Copy)]
pub enum Transport {
    Ring,
    Socket,
    Tcp,
}

pub const TRANSPORTS: [Transport; 3] = [Transport::Ring, Transport::Socket, Transport::Tcp];

#[derive(Default)]
pub struct Tally {
    pub uses: AtomicU64,
    pub sessions: AtomicU64,
    pub vanished: AtomicU64,
    pub changes: AtomicU64,
    pub written: AtomicU64,
    pub kills: AtomicU64,
    pub stops: AtomicU64,
    /// Changes that a kill left without an answer.
    pub cut_short: AtomicU64,
    pub comparisons: AtomicU64,
}

pub fn count(counter: &AtomicU64) {
    counter.fetch_add(1, SeqCst);
}

pub struct Subject<'a> {
    pub kind: Kind,
    pub kill_mode: KillMode,
    pub deployables: &'a Deployables,
    pub machine: Machine,
    /// Where a tls enclave serves its site.
    pub site_port: u16,
    pub session_port: u16,
    pub tally: Tally,
    /// Odd while the owner is disrupting the enclave. Only then may a request fail.
    epoch: AtomicU64,
}

impl fmt::Display for Subject<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kill_mode = match self.kill_mode {
            KillMode::Never => "spared",
            KillMode::Enclave => "killed",
            KillMode::WithLauncher => "killed with its launcher",
        };
        write!(f, "{} {kill_mode}", self.kind)
    }
}

impl<'a> Subject<'a> {
    /// Running, with its release or its site's key.
    pub fn new(kind: Kind, kill_mode: KillMode, deployables: &'a Deployables) -> Self {
        let (machine, tally, epoch) = Default::default();
        let (site_port, session_port) = (free_port(), free_port());
        let subject =
            Self { kind, kill_mode, deployables, machine, site_port, session_port, tally, epoch };
        let (port, backends) =
            (site_port.to_string(), deployables.backends.map(|it| it.to_string()));
        let backends = backends.join(",");
        let options: &[&str] = match kind {
            Kind::Beam => &["--runtime", &deployables.release],
            Kind::Tls => &["--allow-listen", &port, "--allow-connect", &backends],
            _ => &[],
        };
        subject.start(options).unwrap();
        match kind {
            Kind::Beam => subject.donjon(&["deploy", NAME, &deployables.release]).unwrap(),
            Kind::Lua | Kind::Native | Kind::Container => {}
            Kind::Keys | Kind::Tls => {
                let import = ["key", "import", SITE_KEY, &deployables.site_key(), "--in", NAME];
                subject.donjon(&import).unwrap();
            }
        }
        subject
    }

    pub fn donjon(&self, arguments: &[&str]) -> Result {
        match self.machine.donjon(arguments) {
            Outcome { status: 0, .. } => Ok(()),
            Outcome { status: 1, command, stderr, .. } => {
                Err(format!("{command}: {stderr}").into())
            }
            other => panic!("not even a kill excuses {other:#?}"),
        }
    }

    pub fn start(&self, options: &[&str]) -> Result {
        let (kind, address) = (self.kind.to_string(), format!("127.0.0.1:{}", self.session_port));
        self.donjon(&[&["start", &kind, "--name", NAME, "--listen", &address], options].concat())
    }

    /// In KB. A log that cannot be read counts as empty, which only lowers the folder's ceiling.
    pub fn log_size(&self) -> u64 {
        self.machine.donjon(&["logs", NAME]).stdout.len() as u64 / 1024
    }

    pub fn folder(&self) -> PathBuf {
        self.machine.home().join("enclaves").join(NAME)
    }

    /// As the bearer of a token, or as the owner.
    pub fn enclave(&self, token: Option<Token>, transport: Transport) -> Result<Enclave> {
        let (home, name) = (Home::at(&self.machine.home())?, NAME.parse()?);
        let mut record = Record { token, ..Record::require(&home, &name)? };
        if let Transport::Tcp = transport {
            record.place = Location::Connected(format!("127.0.0.1:{}", self.session_port));
        }
        let key = || donjon_admin::owner_key::load_or_make(&home, || unreachable!());
        let mut enclave = Enclave::new(&home, &name, record, key)?;
        enclave.switchless = matches!(transport, Transport::Ring);
        Ok(enclave)
    }

    pub fn open(&self, token: Option<Token>, transport: Transport) -> Result<Session> {
        let session = self.enclave(token, transport)?.open(Opening::Never)?;
        count(&self.tally.sessions);
        Ok(session)
    }

    pub fn request(&self, function: &str, arguments: Vec<Value>) -> Request {
        let arguments = Value::List(arguments);
        Request::Call { function: self.function(function), arguments, receipt: false }
    }

    pub fn function(&self, name: &str) -> String {
        if self.kind == Kind::Beam { format!("soak:{name}") } else { name.into() }
    }

    pub fn call(&self, session: &mut Session, name: &str, arguments: Vec<Value>) -> Result<Value> {
        Ok(session.call(&self.function(name), arguments, false)?.0.plain())
    }

    /// A call or a signature, whose result is checked.
    pub fn use_once(&self, session: &mut Session, size: usize) -> Result {
        if self.kind.runs_code() {
            let text = Value::Text(text_of(size));
            assert!(self.call(session, "echo", vec![text.clone()])? == text, "a wrong echo");
        } else {
            let key = session.key_info(SITE_KEY)?;
            sign(session, &key)?;
        }
        count(&self.tally.uses);
        Ok(())
    }

    pub fn epoch(&self) -> u64 {
        self.epoch.load(SeqCst)
    }

    pub fn next_era(&self) {
        count(&self.epoch);
    }

    /// Of the enclave and its launcher.
    pub fn pids(&self) -> [u32; 2] {
        eventually("the enclave has a process", || {
            let enclave = self.machine.pid(NAME);
            let status = fs::read_to_string(format!("/proc/{enclave}/status")).ok()?;
            let parent = status.lines().find_map(|line| line.strip_prefix("PPid:"))?;
            Some([enclave, parent.trim().parse().ok()?])
        })
    }

    pub fn await_free_folder(&self) {
        let sealed = self.folder().join("sealed");
        eventually("the folder is free", || File::open(&sealed).unwrap().try_lock().ok());
    }
}

/// An enclave that is restarting into new code may have gone already.
pub fn kill(pid: u32) {
    let _ = kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::KILL);
    eventually("the process dies", || (!is_alive(pid)).then_some(()));
}

/// Unlike any other.
pub fn text_of(size: usize) -> String {
    let piece = Nonce::random().to_string();
    piece.repeat(1 + size.saturating_sub(1) / piece.len())
}

pub fn sign(session: &mut Session, key: &KeyInfo) -> Result {
    let algorithm: &dyn VerificationAlgorithm = match key.key_type {
        KeyType::Rsa(_) => &signature::RSA_PKCS1_2048_8192_SHA256,
        KeyType::P256 => &signature::ECDSA_P256_SHA256_ASN1,
        KeyType::P384 => &signature::ECDSA_P384_SHA256_ASN1,
        KeyType::Ed25519 => &signature::ED25519,
    };
    let message = text_of(1).into_bytes();
    let signed = session.sign_message(key, &message)?;
    let verdict = UnparsedPublicKey::new(algorithm, &key.spki[..]).verify(&message, &signed);
    assert!(verdict.is_ok(), "a wrong signature by {}", key.label);
    Ok(())
}

/// Whether a kill explains the error. It never explains a refusal.
pub fn is_excused(error: &(dyn std::error::Error + 'static)) -> bool {
    !error.downcast_ref().is_some_and(donjon_session::Error::is_refusal)
}
