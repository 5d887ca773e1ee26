//! The commands for a cluster: `cluster`, `sync` and `expel`.

use anyhow::{Context as _, Result};
use donjon_admin::{Opening, cluster};
use donjon_protocol::cluster::Roster;
use donjon_protocol::identity::Name;
use serde_json::json;

use crate::context::Context;
use crate::terminal::{self, notice};

fn no_cluster(name: &Name) -> String {
    format!("`{name}` is in no cluster; `donjon start KIND --name OTHER --join {name}` forms one")
}

fn roster_of(context: &Context, name: &Name) -> Result<Roster> {
    let enclave = context.enclave(name)?;
    if let Some(roster) = cluster::roster(&context.owner, name)? {
        return Ok(roster);
    }
    // It may know of a cluster that this machine has forgotten.
    let _ = enclave.impatient().open(Opening::Never);
    cluster::roster(&context.owner, name)?.with_context(|| no_cluster(name))
}

pub fn list(context: &Context, name: &Name) -> Result<()> {
    roster_of(context, name)?;
    let survey = cluster::list_members(&context.owner, name)?.with_context(|| no_cluster(name))?;
    for (member, error) in &survey.missed {
        notice(format!("`{member}` was not heard, and may know of later changes: {error}"));
    }
    let members = survey.roster.members;
    let list = members.iter().map(|it| {
        json!({ "name": it.name.as_str(), "node": it.credentials.node, "addresses": it.addresses })
    });
    let rows = members.iter().map(|it| {
        let node = it.credentials.node.clone().unwrap_or("replica".into());
        [it.name.to_string(), node, it.addresses.last().cloned().unwrap_or_default()]
    });
    context.report(list.collect(), terminal::table(&rows.collect::<Vec<_>>()))
}

pub fn sync(context: &Context, name: &Name) -> Result<()> {
    roster_of(context, name)?;
    let report = cluster::sync(&context.owner, name)?.with_context(|| no_cluster(name))?;
    let members = report.members;
    report.into_result("the catching up")?;
    notice(format!("all {members} members are up to date"));
    Ok(())
}

pub fn expel(context: &Context, name: &Name) -> Result<()> {
    let holds_keys =
        roster_of(context, name)?.members.iter().all(|it| it.credentials.node.is_none());
    let expulsion = cluster::expel(&context.owner, name)?.with_context(|| no_cluster(name))?;
    let rest = match (holds_keys, expulsion.refuses_callers) {
        (false, _) => "keeps its state",
        (true, true) => "now refuses the cluster's callers, and keeps its keys",
        (true, false) => {
            "still has its grants, which no `revoke` in the cluster ends, and its keys"
        }
    };
    notice(format!("{name} is expelled. It {rest} until `donjon rm {name}`"));
    Ok(expulsion.report.into_result("the expulsion")?)
}
