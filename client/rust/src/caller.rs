//! A program that uses an enclave with a token. It never reads the owner's key.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use donjon_home::{At, Home, names_in};
use donjon_protocol::identity::{Kind, Name};
use zeroize::Zeroizing;

use crate::record::{Place, Record, Token, Trust};
use crate::{Enclave, Error, Opening, Result, Session, local_token};

/// Set to `socket`, it keeps callers from offering shared memory.
const TRANSPORT_VARIABLE: &str = "DONJON_TRANSPORT";

/// All that it takes to open sessions. It reads no file or variable after it is made, so it goes
/// on working in a process that has dropped its privileges.
#[derive(Clone)]
pub struct Caller {
    enclave: Enclave,
    /// Through which the socket of an enclave in `DONJON_HOME` stays within reach.
    folder: Option<Arc<File>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Listed {
    pub name: Name,
    pub kind: Kind,
}

impl Caller {
    /// Looks for a token in `DONJON_HOME`, and then among the system's.
    pub fn find(name: &Name) -> Result<Self> {
        let home = home();
        let record = record_of(&home, name).ok_or_else(|| {
            Error::Input(format!(
                "no token for `{name}` can be read here; start it in this DONJON_HOME, or get a \
                 token from `donjon grant` and use `donjon connect {name} ADDRESS --token FILE`"
            ))
        })?;
        Self::new(&home, name, record)
    }

    /// The enclave is looked for where [`Caller::find`] would, unless [`Caller::at`] says where.
    pub fn with_token(text: &str) -> Result<Self> {
        let (token, home) = (Token::from_text(text)?, home());
        let name = token.enclave.clone();
        let known = Record::load(&home, &name).ok().flatten();
        let known = known.filter(|record| record.place != Place::Unknown);
        let hosted_here = home.enclave(&name).join("socket").exists();
        let (place, trust) = match known {
            Some(record) => (record.place, record.trust),
            None if hosted_here => (Place::Local { listen: None }, Trust::default()),
            None => (system_place(&name), Trust::default()),
        };
        Self::new(&home, &name, Record { place, trust, token: Some(token), ..Record::default() })
    }

    fn new(home: &Home, name: &Name, mut record: Record) -> Result<Self> {
        let is_local = matches!(record.place, Place::Local { .. });
        let folder = is_local.then(|| home.enclave(name).join(donjon_home::CALLERS));
        let folder =
            folder.map(|path| File::open(&path).at("open", path).map(Arc::new)).transpose()?;
        if let Some(folder) = &folder {
            record.place =
                Place::Connected(donjon_home::socket_in(folder).to_string_lossy().into());
        }
        let keyless = || {
            Err(Error::Input(
                "this token is for a key of your own, which only the `donjon` command reads; \
                 have one granted to a name instead"
                    .into(),
            ))
        };
        let mut enclave = Enclave::new(home, name, record, keyless)?;
        enclave.switchless = Self::is_switchless_wanted();
        Ok(Self { enclave, folder })
    }

    /// `HOST:PORT`, or the absolute path of a socket.
    pub fn at(mut self, address: &str) -> Self {
        self.enclave.record.place = Place::Connected(address.into());
        self.folder = None;
        self
    }

    pub fn trusting(mut self, trust: Trust) -> Self {
        self.enclave.record.trust = trust;
        self
    }

    pub(crate) fn trust(&self) -> &Trust {
        &self.enclave.record.trust
    }

    pub(crate) fn is_switchless_wanted() -> bool {
        std::env::var(TRANSPORT_VARIABLE).as_deref() != Ok("socket")
    }

    pub fn name(&self) -> &Name {
        &self.enclave.name
    }

    /// The enclaves that [`Caller::find`] has a token for, and the system's key stores.
    pub fn visible() -> Vec<Listed> {
        let home = home();
        let system = names_in(Path::new(donjon_home::SYSTEM_SOCKETS)).unwrap_or_default();
        let system: Vec<Name> = system.iter().flat_map(|name| name.parse()).collect();
        let mut names = [home.enclaves().unwrap_or_default(), system.clone()].concat();
        names.sort();
        names.dedup();
        let listed = names.into_iter().filter_map(|name| {
            let kind = record_of(&home, &name).and_then(|record| Some(record.token?.kind));
            Some(Listed { kind: kind.or(system.contains(&name).then_some(Kind::Keys))?, name })
        });
        listed.collect()
    }

    /// Attests the enclave. It waits out a restart, and starts no thread.
    pub fn connect(&self) -> Result<Session> {
        self.enclave.clone().open(Opening::Never).map_err(|error| match error {
            Error::Unreachable { cause, .. } if self.folder.is_some() => Error::Unreachable {
                address: format!("`{}`, which is stopped", self.name()),
                cause,
            },
            other => other,
        })
    }
}

/// A daemon may have none, and then finds only the system's enclaves.
fn home() -> Home {
    Home::from_env()
        .unwrap_or_else(|_| Home::at(Path::new("/nonexistent")).expect("it is absolute"))
}

fn record_of(home: &Home, name: &Name) -> Option<Record> {
    let at_home = Record::load(home, name).ok().flatten().and_then(|record| {
        let token = record.token.or_else(|| read_token(local_token::path(home, name)))?;
        Some(Record {
            place: record.place,
            trust: record.trust,
            token: Some(token),
            ..Record::default()
        })
    });
    at_home.or_else(|| {
        let folder = donjon_home::system_tokens(name);
        let files = names_in(&folder).ok()?.into_iter().filter(|it| it.ends_with(".token"));
        let token = files.map(|file| folder.join(file)).find_map(read_token)?;
        Some(Record { place: system_place(name), token: Some(token), ..Record::default() })
    })
}

fn system_place(name: &Name) -> Place {
    Place::Connected(donjon_home::system_socket(name).to_string_lossy().into())
}

pub(crate) fn read_token(path: PathBuf) -> Option<Token> {
    Token::from_text(&Zeroizing::new(std::fs::read_to_string(path).ok()?)).ok()
}
