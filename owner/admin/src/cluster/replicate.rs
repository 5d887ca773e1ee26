//! Records what has changed in each replica, and carries keys, grants and configurations between
//! the replicas.

use donjon_protocol::cluster::{ClusterAnswer, ClusterRequest, Item};
use donjon_protocol::encoding::Stored;
use donjon_protocol::identity::Name;
use donjon_protocol::sites::{CONFIGURATION_FILE, Configuration};
use donjon_protocol::workload::Area;
use donjon_session::record::Token;
use donjon_session::{Error, Result};

use super::history::{ChangeHistory, ChangeSubject, PRESENT, change_id};
use super::ledger::{ItemVersion, Wanted, subject_of, versions};
use super::{ClusterOwner, LedgerFile, LockedCluster, MemberConnection};
use crate::local_token;
use crate::workload::Workload;

impl LockedCluster<'_> {
    /// Gives each member that was reached the ledger, and each replica all that the ledger wants.
    pub(super) fn catch_up(&mut self) -> Result<()> {
        if self.file.ledger.holds_keys() {
            self.take_inventory();
            self.record_member_changes()?;
            self.settle_divergence();
            self.give_up_lost();
            self.save()?;
        }
        // The ledger goes first, so that what is then delivered is never taken for a new change.
        let ready = self.distribute_ledger();
        if self.file.ledger.holds_keys() {
            for index in (0..self.connections.len()).filter(|index| !ready.contains(index)) {
                self.revoke_outdated(index);
            }
            self.deliver_all(&ready);
            self.distribute_ledger();
        }
        Ok(())
    }

    /// Revokes the outdated grants in a replica that could not store the ledger. A revocation needs
    /// no room on the replica's disk.
    fn revoke_outdated(&mut self, index: usize) {
        let wanted = self.file.ledger.wanted();
        let outdated = self.connections[index].holds.iter().filter(|(item, held)| {
            matches!(item, Item::Grant(_)) && self.target(&wanted, item, Some(held)) != Some(**held)
        });
        let outdated =
            Vec::from_iter(outdated.map(|(item, held)| (subject_of(item, held), item.clone())));
        let (connection, file) = (&mut self.connections[index], &mut self.file);
        for (subject, item) in outdated {
            let (removed, meant) = (connection.remove(&item), file.ledger.history.value(&subject));
            if connection.check(removed).is_some()
                && let Some(kept) = &connection.kept
                && !file.newcomers.contains(connection.name())
            {
                // Compared with the replica's old ledger, this revocation looks like a change that
                // the owner made there. It must not end a newer grant of the same name.
                file.ledger.record_changes(kept, &connection.holds);
                file.ledger.history.record(subject, meant);
            }
        }
    }

    /// Gives the indices of the connections whose members have stored the ledger.
    fn distribute_ledger(&mut self) -> Vec<usize> {
        let connections = self.connections.iter_mut().enumerate();
        let ready = connections.filter_map(|(index, connection)| {
            let kept = connection.keep(&self.file.ledger);
            connection.check(kept)?;
            if connection.session.keeps_ledger() {
                self.file.newcomers.remove(connection.name());
            }
            Some(index)
        });
        ready.collect()
    }

    fn take_inventory(&mut self) {
        let (key, wanted) = (self.file.ledger.common_key(&self.key), self.file.ledger.wanted());
        let take_inventory = |connection: &mut MemberConnection| {
            connection.session.cluster(ClusterRequest::Share(key.clone()))?;
            connection.take_inventory(&wanted)
        };
        self.connections.retain_mut(|connection| {
            connection.failure = None;
            let mut taken = take_inventory(connection);
            // It may have been restarted since it was reached.
            if taken.as_ref().is_err_and(Error::is_interruption) {
                let reopened =
                    self.owner.enclave(connection.name()).and_then(|it| connection.reopen(it));
                taken = reopened
                    .and_then(|()| connection.renew_entry(self.owner.home(), &mut self.file.ledger))
                    .and_then(|()| take_inventory(connection));
            }
            taken.map_err(|error| self.absent.insert(connection.name().clone(), error)).is_ok()
        });
    }

    fn record_member_changes(&mut self) -> Result<()> {
        let (file, mut without_ledger) = (&mut self.file, Vec::new());
        for connection in &self.connections {
            // A member that cannot keep a ledger stays a newcomer until it is up to date. For such
            // a member, `kept` was made during this connection.
            let is_new = file.newcomers.contains(connection.name());
            match &connection.kept {
                Some(kept) if !is_new || !connection.session.keeps_ledger() => {
                    file.ledger.record_changes(kept, &connection.holds);
                    if kept.changes(&connection.holds).iter().any(|(item, ..)| is_local_grant(item))
                    {
                        renew_local_tokens(self.owner, connection.name(), &file.ledger.names())?;
                    }
                }
                _ if is_new => {
                    let is_own = |item: &&Item| match item {
                        Item::Grant(caller) => {
                            file.ledger.history.get(&ChangeSubject::Grant(caller.clone())).is_none()
                        }
                        _ => false,
                    };
                    for item in
                        connection.holds.keys().filter(is_own).filter(|it| !is_local_grant(it))
                    {
                        let name = connection.name();
                        self.owner.notice(&format!(
                            "{item} in `{name}` is not the cluster's, and is revoked"
                        ));
                    }
                }
                _ => without_ledger.push(connection),
            }
        }
        self.connections.iter().for_each(|connection| adopt_unknown(file, connection));
        without_ledger.iter().for_each(|connection| infer_additions(file, connection));
        without_ledger
            .iter()
            .for_each(|connection| infer_revocations(file, connection, self.owner));
        Ok(())
    }

    /// Settles changes that were made without knowledge of each other, and tells the user the
    /// outcome.
    fn settle_divergence(&mut self) {
        let history = &mut self.file.ledger.history;
        for subject in
            Vec::from_iter(history.subjects().filter(|it| history.has_diverged(it)).cloned())
        {
            let outcome = match &subject {
                ChangeSubject::Grant(caller) => format!(
                    "the grant of `{caller}` was changed in two ways, so it is revoked; grant it \
                     again if it is wanted"
                ),
                ChangeSubject::Configuration => {
                    "two configurations were deployed apart; the later one stays".into()
                }
                _ => continue,
            };
            self.owner.notice(&outcome);
            history.record(subject.clone(), history.value(&subject));
        }
    }

    /// Gives up each change that no replica has any more. Otherwise a change that was lost with its
    /// only replica would leave all the others behind for good.
    fn give_up_lost(&mut self) {
        if self.connections.is_empty()
            || self.connections.len() != self.file.ledger.roster.members.len()
        {
            return;
        }
        for (item, wanted) in self.file.ledger.wanted() {
            let held = Vec::from_iter(self.connections.iter().filter_map(|it| it.holds.get(&item)));
            for lost in wanted.iter().filter(|it| !held.contains(it)) {
                self.owner.notice(&format!(
                    "no replica has the last change to {item}, so that is given up"
                ));
                let (history, subject) = (&mut self.file.ledger.history, subject_of(&item, lost));
                match (&item, held.iter().find(|it| it.fingerprint == lost.fingerprint)) {
                    // The lost grant was meant to replace any earlier grant of that name, so the
                    // earlier one must not stay.
                    (Item::Grant(_), _) => history.record(subject, None),
                    (_, Some(earlier)) => history.record(subject, Some(earlier.digest)),
                    // The key is forgotten and not marked as deleted, so that a backup can bring it
                    // back.
                    (Item::Key(label), None) => {
                        history.forget(&ChangeSubject::Key(label.clone(), lost.fingerprint));
                        history.forget(&subject);
                    }
                    (Item::Configuration, None) => history.forget(&subject),
                }
            }
        }
    }

    fn deliver_all(&mut self, ready: &[usize]) {
        let (wanted, mut work) = (self.file.ledger.wanted(), Vec::new());
        for &index in ready {
            let holds = &self.connections[index].holds;
            let unwanted = holds.keys().filter(|item| !wanted.contains_key(item));
            for item in wanted.keys().chain(unwanted) {
                let target = self.target(&wanted, item, holds.get(item));
                work.extend(
                    (target != holds.get(item).copied()).then(|| (item.clone(), target, index)),
                );
            }
        }
        // Keys are deleted last, once the configuration that named them has been replaced.
        work.sort_by_key(|(item, target, _)| match (item, target) {
            (Item::Grant(_), None) => (0, item.clone()),
            (_, Some(_)) => (1, item.clone()),
            (_, None) => (2, item.clone()),
        });
        for (item, target, index) in &work {
            let done = match target {
                None => self.connections[*index].remove(item),
                Some(version) => self.deliver(*index, item, version),
            };
            self.connections[*index]
                .check(done.map_err(|error| Error::Input(format!("{item}: {error}"))));
        }
    }

    /// The version of `item` that a replica should have, given that it has `held`.
    fn target(
        &self,
        wanted: &Wanted,
        item: &Item,
        held: Option<&ItemVersion>,
    ) -> Option<ItemVersion> {
        let is_unknown = |held| self.file.ledger.history.get(&subject_of(item, held)).is_none();
        match versions(wanted, item) {
            // A local grant that the ledger does not know may stay, since its token is in the
            // owner's own folder.
            [] if is_local_grant(item) && held.is_some_and(is_unknown) => held.copied(),
            [only] => Some(*only),
            keys => keys
                .iter()
                .find(|it| Some(it.fingerprint) == held.map(|it| it.fingerprint))
                .copied(),
        }
    }

    fn deliver(&mut self, index: usize, item: &Item, version: &ItemVersion) -> Result<()> {
        let holders = self.connections.iter_mut().filter(|it| it.holds.get(item) == Some(version));
        let export = || ClusterRequest::Export(item.clone());
        let parcel = holders.flat_map(|holder| holder.session.cluster(export())).next();
        let connection = &mut self.connections[index];
        let Some(ClusterAnswer::Parcel(parcel)) = parcel else {
            // The token that this grant replaced must not go on working meanwhile.
            if let Item::Grant(_) = item {
                connection.remove(item)?;
            }
            return Err(Error::Input("no replica that has it can be reached".into()));
        };
        if *item == Item::Configuration {
            let configuration =
                Configuration::from_stored(&parcel).map_err(|it| Error::Input(it.to_string()))?;
            self.owner.allow_ports(connection.name(), &configuration.reach())?;
            let mut workload = Workload::default();
            workload.insert(Area::Code, CONFIGURATION_FILE, parcel.into())?;
            let MemberConnection { mut enclave, session, .. } =
                MemberConnection::open(self.owner.enclave(connection.name())?)?;
            connection.session = enclave.deploy(session, &workload, |_| {})?;
            connection.enclave = enclave;
            // New ports give the replica another measurement, and so another key.
            connection.renew_entry(self.owner.home(), &mut self.file.ledger)?;
        } else {
            connection.session.cluster(ClusterRequest::Import(item.clone(), parcel))?;
        }
        connection.holds.insert(item.clone(), *version);
        Ok(())
    }
}

fn is_local_grant(item: &Item) -> bool {
    matches!(item, Item::Grant(caller) if caller.as_str() == local_token::CALLER)
}

/// The grant `local` was made anew in one replica, so the others' programs need its token.
fn renew_local_tokens(owner: &dyn ClusterOwner, from: &Name, members: &[Name]) -> Result<()> {
    let home = owner.home();
    let Some(Token { key, .. }) = local_token::read(home, from) else { return Ok(()) };
    for name in members.iter().filter(|name| *name != from) {
        if let Some(token) = local_token::read(home, name) {
            let renewed = Token { key: key.clone(), ..token }.to_text();
            donjon_local_files::replace(&local_token::path(home, name), renewed.as_bytes())?;
        }
    }
    Ok(())
}

/// A key or a configuration that the ledger has never heard of is the cluster's from now on.
fn adopt_unknown(file: &mut LedgerFile, connection: &MemberConnection) {
    let history = &mut file.ledger.history;
    for (item, held) in connection.holds.iter().filter(|(item, _)| !matches!(item, Item::Grant(_)))
    {
        if let Item::Key(label) = item {
            let key = ChangeSubject::Key(label.clone(), held.fingerprint);
            if file.inherited.get(label) == Some(&held.digest) {
                file.inherited.remove(label);
                for (subject, value) in
                    [(key.clone(), PRESENT), (subject_of(item, held), Some(held.digest))]
                {
                    history.record_after(
                        &ChangeHistory::default(),
                        change_id(&(item, held)),
                        subject,
                        value,
                    );
                }
            }
            history.adopt(key, PRESENT);
        }
        history.adopt(subject_of(item, held), Some(held.digest));
    }
}

/// Infers what was added to a replica that keeps no ledger. If it differs in an item that it was
/// once given, its version is taken to be the newer one.
fn infer_additions(file: &mut LedgerFile, connection: &MemberConnection) {
    let (history, caught_up) =
        (&mut file.ledger.history, file.caught_up.get(connection.name()).copied());
    for (item, held) in connection.holds.iter().filter(|(item, _)| !is_local_grant(item)) {
        let mut facts = vec![(subject_of(item, held), Some(held.digest))];
        if let Item::Key(label) = item {
            facts.push((ChangeSubject::Key(label.clone(), held.fingerprint), PRESENT));
        }
        for (subject, value) in facts {
            match (history.get(&subject), item) {
                (None, _) if caught_up.is_some() => history.record(subject, value),
                (None, _) => history.adopt(subject, value),
                (Some(_), Item::Grant(_)) => {}
                (Some(known), _) if known.value != value && Some(known.time) <= caught_up => {
                    history.record(subject, value);
                }
                _ => {}
            }
        }
    }
}

/// A replica that keeps no ledger cannot say why it lacks a grant. If it may have been given the
/// grant, the grant counts as revoked.
fn infer_revocations(
    file: &mut LedgerFile,
    connection: &MemberConnection,
    owner: &dyn ClusterOwner,
) {
    let (name, caught_up) =
        (connection.name(), file.caught_up.get(connection.name()).copied().unwrap_or(0));
    for (item, wanted) in file.ledger.wanted() {
        let (history, subject) = (&mut file.ledger.history, subject_of(&item, &wanted[0]));
        let was_given = history.get(&subject).is_some_and(|it| it.time <= caught_up);
        if matches!(item, Item::Grant(_))
            && was_given
            && connection.holds.get(&item) != wanted.first()
        {
            owner.notice(&format!("`{name}` no longer has {item}, so that is revoked everywhere"));
            history.record(subject, None);
        }
    }
}
