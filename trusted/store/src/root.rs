//! The root: the one file that is replaced whole, and that says where every journal ends.

use std::collections::BTreeMap;
use std::io::Read;

use donjon_platforms::{LauncherLink, SealingKey};
use donjon_protocol::control::{Ask, MAX_TRANSFER};
use donjon_protocol::coordinator::{Position, Term};
use donjon_protocol::crypto::{Digest, Nonce, PublicKey, Secret};
use donjon_protocol::encoding::{Bytes, Cbor, Stored, decode, encode};
use donjon_protocol::evidence::CpuSvn;
use donjon_protocol::fault::Fault;
use donjon_protocol::identity::{Identity, Name};
use donjon_protocol::state::{Mark, StoreKey};
use minicbor::{Decode, Encode};
use zeroize::Zeroizing;

use crate::cipher::DerivedCipher;
use crate::disk;
use crate::journal::Journal;

pub const FILE: &str = "root";
const ROOT_LABEL: &str = "donjon root 1";
const WRAP_LABEL: &str = "donjon platform wrap 1";

#[derive(Clone, Default, Encode, Decode)]
pub struct Root {
    #[n(0)]
    pub store: Nonce,
    #[n(1)]
    pub boot: Nonce,
    #[n(2)]
    pub version: u64,
    /// A random value, new with each write of the root. A record past the end that the root gives
    /// for its journal counts only if the record carries this value.
    #[n(3)]
    pub epoch: Nonce,
    /// Whether the owner has been given a mark of this boot.
    #[n(4)]
    pub witnessed: bool,
    /// How earlier witnessed boots ended, oldest first.
    #[n(5)]
    pub history: Vec<Mark>,
    #[n(6)]
    pub values: BTreeMap<String, Bytes>,
    #[n(7)]
    pub journals: BTreeMap<String, Journal>,
    /// The term that a coordinator has given this boot.
    #[n(8)]
    pub term: Option<Term>,
    /// How the last boot before this one that had a term ended.
    #[n(9)]
    pub found: Option<Position>,
}

impl Root {
    pub fn value<T: Cbor + Default>(&self, name: &str) -> Result<T, Fault> {
        let stored = self.values.get(name);
        stored.map_or_else(|| Ok(T::default()), |bytes| decode(bytes).map_err(Fault::state))
    }

    pub fn mark(&self) -> Mark {
        let records = self.journals.iter().map(|(name, end)| (name.clone(), end.records)).collect();
        Mark { store: self.store, boot: self.boot, version: self.version, records, salt: None }
    }

    pub fn position(&self) -> Option<Position> {
        self.term.map(|term| Position { term, mark: self.mark() })
    }

    pub fn write(&self, host: &LauncherLink, header: &Header, key: &Secret) -> Result<(), Fault> {
        let bytes = self.seal(header, key)?.into();
        disk::change(host, &Ask::Replace { file: FILE.into(), bytes })
    }

    /// The contents of its file.
    pub fn seal(&self, header: &Header, key: &Secret) -> Result<Vec<u8>, Fault> {
        let mut body = encode(self);
        DerivedCipher::new(key, ROOT_LABEL, &()).seal(&encode(header), &mut body, 0);
        let mut bytes = SealedRoot { header: header.clone(), body: body.into() }.to_stored();
        bytes.extend(Digest::of(&bytes).0);
        if bytes.len() > MAX_TRANSFER {
            return Err(Fault::limit("the grants and deployments of an enclave may take 4M"));
        }
        Ok(bytes)
    }
}

/// What can be read without the store key.
#[derive(Clone, Encode, Decode)]
pub struct Header {
    #[n(0)]
    owner: PublicKey,
    #[n(1)]
    name: Option<Name>,
    #[n(2)]
    pub identity: Digest,
    #[n(3)]
    pub salt: Nonce,
    /// The store key under the platform's sealing key.
    #[n(4)]
    pub wrap: Option<Bytes>,
    /// The microcode that the sealing key of `wrap` is for.
    #[n(5)]
    pub cpusvn: Option<CpuSvn>,
    /// The lowest microcode that a pinned enclave's state has been under before `cpusvn`.
    #[n(6)]
    pub earlier_cpusvn: Option<CpuSvn>,
}

/// How a store's key is kept for the next boot.
pub struct Wrapping {
    pub sealing_key: SealingKey,
    pub earlier_cpusvn: Option<CpuSvn>,
}

impl From<SealingKey> for Wrapping {
    fn from(sealing_key: SealingKey) -> Self {
        Self { sealing_key, earlier_cpusvn: None }
    }
}

impl Header {
    pub fn new(identity: &Identity, key: &StoreKey, wrapping: Option<&Wrapping>) -> Self {
        let wrap = wrapping.map(|Wrapping { sealing_key, .. }| {
            // There is room for the tag, so that the buffer does not move and leave a copy of the
            // key behind.
            let mut wrap = Vec::with_capacity(64);
            wrap.extend(key.key.0);
            DerivedCipher::new(&sealing_key.key, WRAP_LABEL, &()).seal(&key.salt.0, &mut wrap, 0);
            wrap.into()
        });
        let (owner, name) = (identity.owner, identity.name.clone());
        let cpusvn = wrapping.and_then(|it| it.sealing_key.cpusvn);
        let earlier_cpusvn = wrapping.and_then(|it| it.earlier_cpusvn);
        let (identity, salt) = (identity.digest(), key.salt);
        Self { owner, name, identity, salt, wrap, cpusvn, earlier_cpusvn }
    }

    pub fn unwrap_key(&self, sealing_key: &Secret) -> Option<Secret> {
        let mut wrap = Zeroizing::new(self.wrap.as_ref()?.to_vec());
        let key = DerivedCipher::new(sealing_key, WRAP_LABEL, &()).open(&self.salt.0, &mut wrap)?;
        key.try_into().ok().map(Secret)
    }
}

/// On disk this is followed by its SHA-256, so that damage can be told apart from a wrong key.
#[derive(Clone, Encode, Decode)]
pub struct SealedRoot {
    #[n(0)]
    pub header: Header,
    #[n(1)]
    body: Bytes,
}

impl Stored for SealedRoot {
    const FORMAT: &'static str = "sealed root";
    /// From 2 on, the data folder may be the journal `volume`, and `data` may hold exact modes.
    const VERSION: u32 = 2;
    const SAME_SINCE: u32 = 1;
}

impl SealedRoot {
    pub fn read(host: &LauncherLink, identity: &Identity) -> Result<Self, Fault> {
        let mut bytes = Vec::new();
        disk::SealedFileReader { host, file: FILE.into(), offset: 0 }
            .take(MAX_TRANSFER as u64)
            .read_to_end(&mut bytes)
            .map_err(|error| disk::unreadable(FILE, &error))?;
        let sealed = match bytes.split_last_chunk() {
            Some((stored, checksum)) if Digest::of(stored).0 == *checksum => {
                Self::from_stored(stored).map_err(Fault::state)?
            }
            _ => return Err(disk::unusable(FILE, "is damaged")),
        };
        let Header { owner, name, .. } = &sealed.header;
        if (owner, name) != (&identity.owner, &identity.name) {
            let name = name.as_ref().map_or("", Name::as_str);
            return Err(Fault::state(format!(
                "the sealed folder holds the state of another enclave, `{name}` of {owner}; \
                 put this enclave's own folder back"
            )));
        }
        Ok(sealed)
    }

    pub fn open(&self, key: &Secret) -> Result<Root, Fault> {
        let mut body = self.body.clone();
        let plain = DerivedCipher::new(key, ROOT_LABEL, &()).open(&encode(&self.header), &mut body);
        plain
            .and_then(|plain| decode(plain).ok())
            .ok_or_else(|| disk::unusable(FILE, "was not sealed under this enclave's key"))
    }
}
