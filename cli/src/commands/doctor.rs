//! `donjon doctor`. Root may open and do anything, so it also asks for those who may not.

use std::process::{Command, Stdio};

use anyhow::{Context as _, Result, ensure};
use donjon_host::platforms::Finding;
use donjon_owner::place;
use serde_json::{Value, json};

use super::system::users::User;
use crate::context::Context;
use crate::terminal::{self, notice};

/// As in `host/systemd/donjon.sysusers`.
const USER_OF_UNITS: &str = "donjon";
/// Unlike its path, this works for a user who may not enter its folder.
const THIS_PROGRAM: &str = "/proc/self/exe";
/// The variables that findings depend on, beside those that every host gets.
const SETTINGS: [&str; 2] =
    [donjon_owner::GUEST_ROOT_VARIABLE, donjon_host::launcher::subordinate_ids::MAPPER_VARIABLE];

pub fn doctor(context: &Context, user: Option<&str>) -> Result<()> {
    let present = rustix::process::geteuid();
    if let Some(name) = user {
        let user = User::find(name)?.with_context(|| format!("there is no user {name}"))?;
        if user.id != present.as_raw() {
            ensure!(present.is_root(), "only root can judge for another user; run it with sudo");
            // That user can read the process, so it keeps neither root's variables nor its terminal.
            let mut doctor = place::host_process(THIS_PROGRAM, context.home.path());
            doctor.envs(SETTINGS.iter().filter_map(|it| Some((it, std::env::var_os(it)?))));
            doctor.arg("doctor").args(context.json.then_some("--json")).stdin(Stdio::null());
            let _ = rustix::process::setsid();
            return user.exec(&mut doctor).map(|never| match never {});
        }
    }

    let diagnosis = donjon_owner::doctor::examine(context);
    let own = Vec::from_iter(diagnosis.findings.iter().map(|(platform, it)| entry(platform, it)));
    let others = if present.is_root() && user.is_none() { other_users()? } else { Vec::new() };
    let lacks = Vec::from_iter(others.iter().flat_map(|name| lacks_of(name, &own)));
    let mut list = Vec::new();
    for entry in own {
        let theirs = lacks.iter().filter(|it| is_about_the_same(it, &entry));
        list.extend([&entry].into_iter().chain(theirs).cloned());
    }
    let table = terminal::table(&Vec::from_iter(list.iter().map(row)));
    context.report(list.into(), table)?;
    ensure!(diagnosis.can_run_enclaves, "no enclave can run on this machine");
    Ok(())
}

/// Who else is likely to launch enclaves: the units, and whoever ran `sudo`.
fn other_users() -> Result<Vec<String>> {
    let mut names = Vec::new();
    for name in [USER_OF_UNITS.into()].into_iter().chain(std::env::var("SUDO_USER")) {
        if User::find(&name)?.is_some_and(|it| it.id != 0) && !names.contains(&name) {
            names.push(name);
        }
    }
    Ok(names)
}

/// What that user lacks, but for what is among root's findings too.
fn lacks_of(user: &str, of_root: &[Value]) -> Vec<Value> {
    let ask = || -> Result<Vec<Value>> {
        let ended =
            Command::new(THIS_PROGRAM).args(["doctor", "--json", "--user", user]).output()?;
        let complaint = String::from_utf8_lossy(&ended.stderr).replace("donjon: ", "");
        serde_json::from_slice(&ended.stdout).ok().context(complaint.trim().to_owned())
    };
    let found = ask().inspect_err(|why| notice(format!("cannot judge for {user}: {why}")));
    let mut lacks = found.unwrap_or_default();
    lacks.retain(|it| it["status"] != "ok" && !of_root.contains(it));
    lacks.iter_mut().for_each(|it| it["user"] = user.into());
    lacks
}

fn is_about_the_same(one: &Value, other: &Value) -> bool {
    ["platform", "subject"].iter().all(|field| one[field] == other[field])
}

fn entry(platform: &str, finding: &Finding) -> Value {
    let (status, detail) = match &finding.result {
        Ok(detail) => ("ok", detail),
        Err(detail) if finding.is_essential => ("missing", detail),
        Err(detail) => ("warning", detail),
    };
    json!({ "platform": platform, "subject": finding.subject, "status": status, "detail": detail })
}

fn row(entry: &Value) -> [String; 4] {
    let text = |field: &str| entry[field].as_str().unwrap_or_default().to_owned();
    let whose = entry["user"].as_str().map(|user| format!("for {user}: ")).unwrap_or_default();
    [text("platform"), text("subject"), text("status"), whose + &text("detail")]
}
