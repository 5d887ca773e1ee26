//! Brings every member that can be reached to what the ledger says.

use std::collections::BTreeMap;

use anyhow::{Context as _, Result, anyhow, bail};
use donjon_client::local_token;
use donjon_client::workload::Workload;
use donjon_protocol::cluster::{ClusterAnswer, ClusterRequest, Inventory, Item, Roster};
use donjon_protocol::crypto::{Digest, Signed};
use donjon_protocol::encoding::Stored;
use donjon_protocol::identity::Name;
use donjon_protocol::session::Request;
use donjon_protocol::sites::{CONFIGURATION_FILE, Configuration};
use donjon_protocol::workload::Area;

use super::ledger::Cluster;
use super::visit::Visit;
use crate::commands::site;
use crate::terminal::notice;

/// The members that are behind, and why.
#[derive(Default)]
pub struct Missed(pub BTreeMap<Name, anyhow::Error>);

impl Missed {
    fn check<T>(&mut self, name: &Name, result: Result<T>) -> Option<T> {
        result.map_err(|error| _ = self.0.entry(name.clone()).or_insert(error)).ok()
    }

    /// `what` has been done, but not everywhere.
    pub fn into_result(self, what: &str) -> Result<()> {
        let Some(first) = self.0.keys().next() else { return Ok(()) };
        let lines = self.0.iter().map(|(name, error)| format!("\n  {name}: {error:#}"));
        bail!(
            "{what} missed {} of the members:{}\n`donjon sync {first}` catches them up, and \
             `donjon expel {first}` gives one up",
            self.0.len(),
            lines.collect::<String>()
        )
    }
}

struct Replica {
    visit: Visit,
    holds: Inventory,
}

impl Cluster<'_> {
    /// Attests each member. Only a failure on this machine is an error.
    pub fn sync(&mut self) -> Result<Missed> {
        self.sync_after(None)
    }

    /// Each member gets `urgent`, and the revocations, as soon as it has been attested.
    pub fn sync_after(&mut self, urgent: Option<&Signed<Roster>>) -> Result<Missed> {
        let (mut missed, mut visits) = (Missed::default(), Vec::new());
        for (known, visit) in self.ledger.roster.members.clone().iter().zip(self.reach(urgent)) {
            let enrolled = visit
                .and_then(|mut visit| Ok((visit.enrol(self.context, &known.addresses)?, visit)));
            if let Some((member, visit)) = missed.check(&known.name, enrolled) {
                self.enter(member);
                visits.push(visit);
            }
        }
        self.save()?;
        // Callers learn of a replica from the roster, so it gets its keys first.
        if self.holds_keys() {
            visits = self.replicate(visits, &mut missed)?;
        }
        let roster = self.signed_roster()?;
        for mut visit in visits {
            let handed = visit.hand_over(roster.clone());
            missed.check(visit.name(), handed);
        }
        Ok(missed)
    }

    /// All at once, so that no host delays what shuts somebody out of the others.
    fn reach(&self, urgent: Option<&Signed<Roster>>) -> Vec<Result<Visit>> {
        let wanted = &self.ledger.wanted;
        let revokes = wanted.iter().any(|it| matches!(it, (Item::Grant(_), None)));
        let reach = |enclave: Result<_>| {
            let mut visit = Visit::of(enclave?)?;
            for grant in if revokes { visit.session.grants()? } else { Vec::new() } {
                let item = Item::Grant(grant.caller);
                if wanted.get(&item) == Some(&None) {
                    remove(&mut visit, &item).with_context(|| item.to_string())?;
                }
            }
            urgent.into_iter().try_for_each(|roster| visit.hand_over(roster.clone()))?;
            Ok(visit)
        };
        std::thread::scope(|scope| {
            let enclaves = self.names().into_iter().map(|name| self.context.enclave(&name));
            let threads: Vec<_> = enclaves.map(|it| scope.spawn(move || reach(it))).collect();
            threads.into_iter().map(|it| it.join().expect("a visit does not panic")).collect()
        })
    }

    fn replicate(&mut self, visits: Vec<Visit>, missed: &mut Missed) -> Result<Vec<Visit>> {
        let (key, mut replicas) = (self.common_key()?, Vec::new());
        for mut visit in visits {
            let shared = visit.session.cluster(ClusterRequest::Share(key.clone()));
            let holds = shared.map_err(Into::into).and_then(|_| visit.inventory());
            replicas
                .extend(missed.check(visit.name(), holds).map(|holds| Replica { visit, holds }));
        }
        if !replicas.is_empty() && replicas.len() == self.ledger.roster.members.len() {
            self.give_up_lost(&replicas);
        }
        replicas.retain_mut(|replica| {
            let accounted = self.account_for(replica);
            missed.check(replica.visit.name(), accounted).is_some()
        });
        self.save()?;

        // Deleted keys go after the configuration that named them has gone.
        let mut work: Vec<_> = self.ledger.wanted.iter().collect();
        work.sort_by_key(|(item, wanted)| match (item, wanted) {
            (Item::Grant(_), None) => 0,
            (_, Some(_)) => 1,
            (_, None) => 2,
        });
        for (item, wanted) in work {
            for behind in 0..replicas.len() {
                if replicas[behind].holds.get(item) != wanted.as_ref() {
                    let done = match wanted {
                        None => remove(&mut replicas[behind].visit, item),
                        Some(digest) => parcel(&mut replicas, item, digest).and_then(|parcel| {
                            self.deliver(&mut replicas[behind].visit, item, parcel)
                        }),
                    };
                    missed.check(
                        replicas[behind].visit.name(),
                        done.with_context(|| item.to_string()),
                    );
                }
            }
        }
        Ok(replicas.into_iter().map(|replica| replica.visit).collect())
    }

    /// A change that went with the only replica that had it would leave all others behind for good.
    fn give_up_lost(&mut self, all: &[Replica]) {
        self.ledger.wanted.retain(|item, wanted| {
            if wanted.is_none() || all.iter().any(|it| it.holds.get(item) == wanted.as_ref()) {
                return true;
            }
            notice(format!("no replica has the last change to {item}, so that is given up"));
            // An earlier grant of that name was meant to end.
            *wanted = None;
            matches!(item, Item::Grant(_))
        });
    }

    /// Of what the ledger never heard of, a key is spread. A grant is revoked, for it would open
    /// the keys of all, and may come from a backup that is older than the cluster.
    fn account_for(&mut self, Replica { visit, holds }: &mut Replica) -> Result<()> {
        for (item, digest) in &*holds {
            let wanted = match (item, self.ledger.wanted.get(item)) {
                (Item::Key(label), None | Some(None)) => match self.ledger.deleted.get(label) {
                    Some(gone) if gone.contains(&visit.session.key_info(label)?.fingerprint()) => {
                        None
                    }
                    _ => Some(*digest),
                },
                (_, Some(_)) => continue,
                // Its token is in the owner's own folder.
                (Item::Grant(caller), _) if caller.as_str() == local_token::CALLER => continue,
                (Item::Grant(_), _) => {
                    let name = visit.name();
                    notice(format!("{item} in `{name}` is not the cluster's, and is revoked"));
                    None
                }
                (Item::Configuration, _) => Some(*digest),
            };
            self.ledger.wanted.insert(item.clone(), wanted);
        }
        Ok(())
    }

    fn deliver(&self, visit: &mut Visit, item: &Item, parcel: Vec<u8>) -> Result<()> {
        if *item != Item::Configuration {
            return Ok(visit
                .session
                .cluster(ClusterRequest::Import(item.clone(), parcel.into()))
                .map(drop)?);
        }
        let reach = Configuration::from_stored(&parcel)?.reach();
        site::make_room(&self.context.without_json(), visit.name(), &reach, "the configuration")?;
        let mut workload = Workload::default();
        workload.insert(Area::Code, CONFIGURATION_FILE, parcel)?;
        let Visit { mut enclave, session } = Visit::open(self.context, visit.name())?;
        let session = enclave.deploy(session, &workload, |_| {})?;
        *visit = Visit { enclave, session };
        Ok(())
    }
}

fn parcel(replicas: &mut [Replica], item: &Item, digest: &Digest) -> Result<Vec<u8>> {
    let holders = replicas.iter_mut().filter(|replica| replica.holds.get(item) == Some(digest));
    let mut answers =
        holders.flat_map(|it| it.visit.session.cluster(ClusterRequest::Export(item.clone())));
    match answers.next() {
        Some(ClusterAnswer::Parcel(parcel)) => Ok(parcel.into()),
        _ => Err(anyhow!("no replica that has it can be reached")),
    }
}

fn remove(visit: &mut Visit, item: &Item) -> Result<()> {
    match item {
        Item::Grant(caller) => visit.session.command(Request::Revoke(caller.clone()))?,
        Item::Key(label) => drop(visit.session.delete_key(label.as_str())?),
        Item::Configuration => {}
    }
    Ok(())
}
