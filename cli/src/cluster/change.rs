//! Makes a change in one replica, and carries it to the rest.

use anyhow::{Context as _, Result, bail, ensure};
use donjon_client::local_token;
use donjon_protocol::cluster::Item;
use donjon_protocol::identity::Name;

use super::{Cluster, Visit};
use crate::context::Context;
use crate::terminal::notice;

/// `name`, or if it is a replica that does not answer, another that does.
pub fn any_replica(context: &Context, name: &Name) -> Result<Name> {
    let replicas = Cluster::of(context, name)?.filter(Cluster::holds_keys);
    replicas.map_or(Ok(name.clone()), |cluster| Ok(first_reached(&cluster, name)?.name().clone()))
}

fn first_reached(cluster: &Cluster, name: &Name) -> Result<Visit> {
    Visit::open(cluster.context, name).or_else(|error| {
        let others = cluster.names().into_iter().filter(|other| other != name);
        others.flat_map(|other| Visit::open(cluster.context, &other)).next().ok_or(error)
    })
}

/// Goes to all replicas at once, since any one of their hosts may be what the owner fears.
pub fn revoke(mut cluster: Cluster, caller: Name) -> Result<()> {
    let (is_local, item) = (caller.as_str() == local_token::CALLER, Item::Grant(caller.clone()));
    // A grant that the ledger does not have is revoked wherever it is found.
    if is_local || cluster.ledger.wanted.contains_key(&item) {
        cluster.ledger.wanted.insert(item.clone(), None);
        cluster.save()?;
    }
    cluster.sync()?.into_result("the revocation")?;
    ensure!(
        cluster.ledger.wanted.contains_key(&item),
        "no replica has a grant for `{caller}`; `donjon grants` lists them"
    );
    Ok(())
}

/// Has `work` change one enclave, and carries the change to its replicas, if it has any.
pub fn changing<T>(
    context: &Context,
    name: &Name,
    work: impl FnOnce(&Name) -> Result<T>,
) -> Result<T> {
    changing_keys(context, name, None, work)
}

/// As [`changing`]. `deletes` is the label of the key that `work` deletes, if it deletes one.
pub fn changing_keys<T>(
    context: &Context,
    name: &Name,
    deletes: Option<&str>,
    work: impl FnOnce(&Name) -> Result<T>,
) -> Result<T> {
    let Some(mut cluster) = Cluster::of(context, name)?.filter(Cluster::holds_keys) else {
        return work(name);
    };
    let mut visit = first_reached(&cluster, name)?;
    let (name, mut before) = (visit.name().clone(), visit.inventory()?);
    // A change to an outdated key would put that in the place of the present one.
    if cluster.ledger.wanted.iter().any(|(item, wanted)| before.get(item) != wanted.as_ref()) {
        cluster.sync()?;
        visit = Visit::open(context, &name)?;
        before = visit.inventory()?;
    }
    let doomed = deletes.map_or(Ok(None), |label| visit.session.find_key(label))?;
    let result = work(&name);
    let after = Visit::open(context, &name).and_then(|mut visit| visit.inventory());
    let mut after =
        after.with_context(|| format!("`{name}` was lost during the change; repeat it"))?;

    if let Some(key) = doomed.filter(|key| !after.contains_key(&Item::Key(key.label.clone()))) {
        cluster.ledger.deleted.entry(key.label.clone()).or_default().push(key.fingerprint());
    }
    // It is still behind if those that have the present key are down. That key stays.
    let clash = after.iter().find(|(item, digest)| {
        let held = before.get(item);
        let is_behind = cluster.ledger.wanted.get(item).is_some_and(|it| it.as_ref() != held);
        matches!(item, Item::Key(_)) && is_behind && held != Some(digest)
    });
    let clash = clash.map(|(item, _)| item.clone());
    if let Some(item) = &clash {
        before.remove(item);
        after.remove(item);
    }
    cluster.note(&before, &after);
    cluster.save()?;
    let missed = cluster.sync()?.into_result("the change");
    if let Some(item) = clash {
        bail!(
            "`{name}` has missed a change to {item}, and that one stays; run `donjon sync {name}` \
             with the other replicas up, or choose another label"
        );
    }
    if let (Err(_), Err(missed)) = (&result, &missed) {
        notice(missed.to_string());
    }
    result.and_then(|value| missed.map(|()| value))
}
