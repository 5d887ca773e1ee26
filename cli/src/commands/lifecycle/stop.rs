//! `donjon stop` and `donjon rm`.

use anyhow::{Context as _, Result, ensure};
use donjon_admin::cluster;
use donjon_host::resident::LABEL;
use donjon_protocol::hosting::Task;
use donjon_protocol::identity::Name;
use donjon_session::record::Record;

use super::is_remote;
use crate::commands::system;
use crate::context::Context;
use crate::terminal::notice;
use crate::{packing, place};

pub fn stop(context: &Context, name: &Name) -> Result<()> {
    match record_or_hosted(context, name)?.filter(is_remote) {
        Some(record) => place::order(context, name, &record, Task::Stop(name.clone())),
        None => Ok(place::stop_and_check(context, name)??),
    }
}

pub fn remove(context: &Context, name: &Name, forget: bool, force: bool) -> Result<()> {
    if !force {
        super::consent::to_destroy_keys(context, name, record_or_hosted(context, name)?, forget)?;
    }
    // Its state may live on in a copy, which must not come back as a member.
    let report = cluster::expel(context, name)?.map(|expulsion| expulsion.report);
    let expelled = report.map_or(Ok(()), |mut report| {
        // With it goes any key in which it differed from the others.
        report.disputes.drain(..).for_each(notice);
        report.into_result("the expulsion")
    });
    let expelled = expelled.inspect_err(|missed| notice(format!("{missed:#}")));
    let runs_here = is_hosted_here(context, name);
    let record = record_or_hosted(context, name)?.filter(is_remote);
    if let Some(record) = record.filter(|record| record.token.is_none() && !forget) {
        let removed = place::order(context, name, &record, Task::Remove(name.clone()));
        if !runs_here {
            removed.with_context(|| {
                format!("the host keeps `{name}` (--forget forgets it here all the same)")
            })?;
        }
        if record.place == place::of_system_store(name) {
            system::uninstall(name)?;
        }
    }
    place::stop_here(context, name)?;
    context.turn(name)?.remove_enclave(&context.home)?;
    packing::sweep(context);
    ensure!(
        expelled.is_ok(),
        "`{name}` is removed, but some members would still admit a copy of it"
    );
    Ok(())
}

fn is_hosted_here(context: &Context, name: &Name) -> bool {
    context.home.enclave(name).join(LABEL).exists()
}

/// An operator's home has no record of the enclaves that it hosts.
fn record_or_hosted(context: &Context, name: &Name) -> Result<Option<Record>> {
    match is_hosted_here(context, name) {
        true => Ok(Record::load(&context.home, name)?),
        false => Ok(Some(Record::require(&context.home, name)?)),
    }
}
