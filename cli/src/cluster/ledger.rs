//! What the owner's machine knows of a cluster: who is in it, and what each replica should hold.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context as _, Result};
use donjon_client::record::{load_roster, roster_path};
use donjon_protocol::cluster::{Inventory, Item, Member, Roster};
use donjon_protocol::crypto::{Digest, Nonce, Secret, Signed};
use donjon_protocol::encoding::Stored;
use donjon_protocol::identity::{Kind, Name};
use minicbor::{Decode, Encode};

use crate::context::Context;

#[derive(Encode, Decode)]
pub struct Ledger {
    #[n(0)]
    pub kind: Kind,
    #[n(1)]
    pub roster: Roster,
    /// `None` for what was removed, so that no old copy brings it back.
    #[n(2)]
    pub wanted: BTreeMap<Item, Option<Digest>>,
    /// Drawn anew at each expulsion. The replicas' common key is derived from it.
    #[n(3)]
    salt: Nonce,
    /// The fingerprints of the keys that were deleted, by label. No other key is ever deleted.
    #[n(4)]
    #[cbor(default)]
    pub deleted: BTreeMap<String, Vec<Digest>>,
}

impl Stored for Ledger {
    const FORMAT: &'static str = "cluster";
}

/// A ledger that no other command can change meanwhile.
pub struct Cluster<'a> {
    pub context: &'a Context,
    pub ledger: Ledger,
    _lock: File,
}

fn path(context: &Context, cluster: Nonce) -> PathBuf {
    context.home.path().join("clusters").join(cluster.to_string())
}

fn lock(context: &Context, cluster: Nonce) -> Result<File> {
    donjon_home::make_folder(&context.home.path().join("clusters"))?;
    Ok(donjon_home::lock(&path(context, cluster).with_extension("lock"))?)
}

impl<'a> Cluster<'a> {
    /// The one that this machine's owner has put the enclave into.
    pub fn of(context: &'a Context, name: &Name) -> Result<Option<Self>> {
        if !roster_path(&context.home, name).exists() {
            return Ok(None);
        }
        let enclave = context.enclave(name)?;
        let known = enclave
            .is_owned()
            .then(|| load_roster(&context.home, name, &enclave.key().public_key()));
        let Some(Roster { cluster, .. }) = known.transpose()?.flatten() else { return Ok(None) };
        let (lock, path) = (lock(context, cluster)?, path(context, cluster));
        let lost =
            || format!("`{name}` is in a cluster, whose record {} is missing", path.display());
        Ok(Some(Self {
            context,
            ledger: donjon_home::load(&path)?.with_context(lost)?,
            _lock: lock,
        }))
    }

    pub fn new(context: &'a Context, kind: Kind) -> Result<Self> {
        let roster = Roster { cluster: Nonce::random(), serial: 0, members: Vec::new() };
        let lock = lock(context, roster.cluster)?;
        let ledger = Ledger {
            kind,
            roster,
            wanted: BTreeMap::new(),
            salt: Nonce::random(),
            deleted: BTreeMap::new(),
        };
        Ok(Self { context, ledger, _lock: lock })
    }

    pub fn names(&self) -> Vec<Name> {
        self.ledger.roster.members.iter().map(|member| member.name.clone()).collect()
    }

    pub fn holds_keys(&self) -> bool {
        !self.ledger.kind.runs_code()
    }

    pub fn signed_roster(&self) -> Result<Signed<Roster>> {
        Ok(self.context.owner_key()?.sign(&self.ledger.roster))
    }

    pub fn common_key(&self) -> Result<Secret> {
        Ok(self.context.owner_key()?.derive("donjon replicas 1", &self.ledger.salt))
    }

    /// Adds a member, or brings its entry up to date.
    pub fn enter(&mut self, member: Member) {
        let members = &mut self.ledger.roster.members;
        match members.iter_mut().find(|known| known.name == member.name) {
            Some(known) if *known == member => return,
            Some(known) => *known = member,
            None => members.push(member),
        }
        self.outrank();
    }

    pub fn strike(&mut self, name: &Name) {
        self.ledger.roster.members.retain(|member| member.name != *name);
        self.ledger.salt = Nonce::random();
        self.outrank();
    }

    /// By the clock too, so that a ledger from a backup still outranks what was signed since.
    fn outrank(&mut self) {
        let now = jiff::Timestamp::now().as_millisecond() as u64;
        self.ledger.roster.serial = now.max(self.ledger.roster.serial + 1);
    }

    /// Takes what a command has changed in one replica as wanted in all.
    pub fn note(&mut self, before: &Inventory, after: &Inventory) {
        let changed =
            before.keys().chain(after.keys()).filter(|it| before.get(it) != after.get(it));
        self.ledger.wanted.extend(changed.map(|item| (item.clone(), after.get(item).copied())));
    }

    /// Each member's folder gets the roster too, which callers on this machine read.
    pub fn save(&self) -> Result<()> {
        donjon_home::save(&path(self.context, self.ledger.roster.cluster), &self.ledger)?;
        let signed = self.signed_roster()?.to_stored();
        for path in self.names().iter().map(|name| roster_path(&self.context.home, name)) {
            if std::fs::read(&path).ok().as_ref() != Some(&signed) {
                donjon_home::replace(&path, &signed)?;
            }
        }
        Ok(())
    }
}
