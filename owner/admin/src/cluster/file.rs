//! The file in which the owner's machine keeps a cluster's ledger.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use donjon_local_files::Home;
use donjon_protocol::cluster::{Item, Roster};
use donjon_protocol::crypto::{Digest, Nonce};
use donjon_protocol::encoding::{DecodeError, Stored, decode};
use donjon_protocol::identity::Name;
use donjon_session::Result;
use minicbor::{Decode, Encode};

use super::history::{Change, ChangeSubject};
use super::ledger::Ledger;

pub fn path(home: &Home, cluster: Nonce) -> PathBuf {
    home.path().join("clusters").join(cluster.to_string())
}

#[derive(Encode, Decode)]
pub struct LedgerFile {
    #[n(0)]
    pub ledger: Ledger,
    /// The members that are joining, or were restored from a backup. An item that they lack does
    /// not count as removed, and their own grants are ignored.
    #[n(1)]
    pub newcomers: BTreeSet<Name>,
    /// For members that run 0.1.0 and so keep no ledger: when each was last up to date.
    #[n(2)]
    pub caught_up: BTreeMap<Name, u64>,
    /// The digests of the keys that a file of version 1 listed, by label. Each stays here until a
    /// replica tells its fingerprint.
    #[n(3)]
    pub inherited: BTreeMap<String, Digest>,
}

impl LedgerFile {
    pub fn beginning_with(roster: Roster) -> Self {
        let (newcomers, caught_up, inherited) = Default::default();
        Self { ledger: Ledger::beginning_with(roster), newcomers, caught_up, inherited }
    }

    /// Loads the ledger of the cluster that has this roster. If the file is lost, a new ledger is
    /// begun, and the members' copies will fill it.
    pub fn load(home: &Home, roster: &Roster) -> Result<Self> {
        let mut file = donjon_local_files::load(&path(home, roster.cluster))?
            .unwrap_or_else(|| Self::beginning_with(roster.clone()));
        if roster.serial > file.ledger.roster.serial {
            file.ledger.merge_bare_roster(roster);
        }
        Ok(file)
    }
}

impl Stored for LedgerFile {
    const FORMAT: &'static str = "cluster";
    const VERSION: u32 = 2;

    fn from_stored(bytes: &[u8]) -> std::result::Result<Self, DecodeError> {
        let mut decoder = minicbor::Decoder::new(bytes);
        if decoder.array().ok() != Some(Some(3)) || decoder.str().ok() != Some(Self::FORMAT) {
            return Err(DecodeError::OtherFormat(Self::FORMAT));
        }
        match decoder.u32().map_err(DecodeError::Malformed)? {
            1 => decode::<Version1>(&bytes[decoder.position()..]).map(Into::into),
            Self::VERSION => decode(&bytes[decoder.position()..]),
            version => Err(DecodeError::Newer { format: Self::FORMAT, version }),
        }
    }
}

/// The file as Donjon 0.1.0 wrote it. Its salt is not read, since the ticket keys of 0.1.0 could be
/// derived from the salt.
#[derive(Encode, Decode)]
struct Version1 {
    #[n(1)]
    roster: Roster,
    #[n(2)]
    wanted: BTreeMap<Item, Option<Digest>>,
    /// Fingerprints by label.
    #[n(4)]
    deleted: BTreeMap<String, Vec<Digest>>,
}

impl From<Version1> for LedgerFile {
    fn from(old: Version1) -> Self {
        let mut file = Self::beginning_with(old.roster);
        let mut assume =
            |subject, value| file.ledger.history.assume(subject, Change { time: 0, value });
        for (label, fingerprints) in old.deleted {
            fingerprints
                .into_iter()
                .for_each(|it| assume(ChangeSubject::Key(label.clone(), it), None));
        }
        for (item, value) in old.wanted {
            match item {
                Item::Grant(caller) => assume(ChangeSubject::Grant(caller), value),
                Item::Key(label) => file.inherited.extend(value.map(|digest| (label, digest))),
                Item::Configuration => assume(ChangeSubject::Configuration, value),
            }
        }
        file
    }
}
