//! Stops an enclave, or removes it.

use anyhow::{Context as _, Result, ensure};
use donjon_admin::cluster;
use donjon_host::standalone::LABEL;
use donjon_protocol::hosting::Task;
use donjon_protocol::identity::Name;
use donjon_session::record::Record;

use super::sweep::sweep;
use crate::records::{has_coordinator, is_remote};
use crate::{Owner, place};

pub fn stop(owner: &Owner, name: &Name) -> Result<()> {
    let _turn = owner.turn(name)?;
    match record_or_hosted(owner, name)?.filter(is_remote) {
        Some(record) => place::order(owner, name, &record, Task::Stop(name.clone())),
        None => Ok(place::stop_and_check(owner, name)??),
    }
}

/// With `forget`, the enclave's host is not asked to remove it. Without `force`, the user is asked
/// before private keys are destroyed. `uninstall` is called if it was this machine's system store.
pub fn remove(
    owner: &Owner,
    name: &Name,
    forget: bool,
    force: bool,
    uninstall: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let turn = owner.turn(name)?;
    if !force {
        super::consent::to_destroy_keys(owner, name, record_or_hosted(owner, name)?, forget)?;
    }
    // Its state may live on in a copy, which must not come back as a member.
    let report = cluster::expel(owner, name)?.map(|expulsion| expulsion.report);
    let expelled = report.map_or(Ok(()), |mut report| {
        // A key in which it differed from the others is removed with it, which ends that dispute.
        report.disputes.drain(..).for_each(|it| owner.notice(it));
        report.into_result("the expulsion")
    });
    let expelled = expelled.inspect_err(|missed| owner.notice(format!("{missed:#}")));
    let runs_here = is_hosted_here(owner, name);
    let record = record_or_hosted(owner, name)?.filter(is_remote);
    if let Some(record) = record.filter(|record| record.token.is_none() && !forget) {
        let removed = place::order(owner, name, &record, Task::Remove(name.clone()));
        if !runs_here {
            removed.with_context(|| {
                format!("the host keeps `{name}` (--forget forgets it here all the same)")
            })?;
        }
        if record.place == place::of_system_store(name) {
            uninstall()?;
        }
    }
    place::stop_here(owner, name)?;
    if let Some(record) = record_or_hosted(owner, name)?.filter(|it| has_coordinator(it) && !forget)
        && let Err(error) = owner.enclave_with(name, record)?.leave_coordinator()
    {
        owner.notice(format!(
            "{error}; so `{name}` stays enrolled there, and a copy of it would be unlocked. A new \
             enclave of that name takes its place there with `donjon unlock {name} --restore`"
        ));
    }
    turn.remove_enclave(&owner.home)?;
    sweep(owner);
    ensure!(
        expelled.is_ok(),
        "`{name}` is removed, but some members would still admit a copy of it"
    );
    Ok(())
}

fn is_hosted_here(owner: &Owner, name: &Name) -> bool {
    owner.home.enclave(name).join(LABEL).exists()
}

/// An operator's home has no record of the enclaves that it hosts.
fn record_or_hosted(owner: &Owner, name: &Name) -> Result<Option<Record>> {
    match is_hosted_here(owner, name) {
        true => Ok(Record::load(&owner.home, name)?),
        false => Ok(Some(Record::require(&owner.home, name)?)),
    }
}
