//! Giving an enclave a new bundle, and then its state: `pack`, `upgrade` and `unlock`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use donjon_admin::{MadeOn, Opening, Restoration, exposure};
use donjon_protocol::deploy::Report;
use donjon_protocol::hosting::Task;
use donjon_protocol::identity::{Kind, Name};
use donjon_protocol::keys::KeyInfo;
use donjon_protocol::text::Escaped;
use donjon_session::Proof;
use donjon_session::record::{Packed, Place, Record, roster_path};
use serde_json::json;

use super::{
    announce, booted, check_join, check_same_kind, is_remote, note_join, packed_here, release,
    unfinished,
};
use crate::commands::{deploy, logs, site};
use crate::context::Context;
use crate::options::{self, Launch, Remote};
use crate::packing::{self, Bundle, Renewal};
use crate::place;
use crate::terminal::{self, notice};

/// Makes the next bundle of `record`, and expects it from now on. Until it has been seen, the one
/// that last ran is accepted too. Without a `kind`, it inherits all that `launch` leaves open.
pub fn supersede(
    context: &Context,
    name: &Name,
    (launch, renewal): (&Launch, &Renewal),
    record: &mut Record,
    kind: Option<Kind>,
) -> Result<Bundle> {
    ensure!(
        record.token.is_none(),
        "`{name}` is somebody else's enclave here; choose another name"
    );
    let (kind, earlier) = match kind {
        Some(kind) => (kind, None),
        None => packed_here(name, record).map(|it| (it.identity.kind, Some(it)))?,
    };
    // A bundle that was only packed has no state to keep.
    let placed = record.packed.as_ref().filter(|_| record.place != Place::Unknown);
    placed.map_or(Ok(()), |placed| check_same_kind(name, placed, kind))?;
    if earlier.is_some_and(|earlier| earlier.identity.pin.is_some() || launch.pin.is_some()) {
        bail!(
            "a pinned enclave takes no state from another; `donjon rm {name}`, and start it afresh"
        );
    }
    check_join(context, name, launch, kind)?;
    let (_, hardware) = packing::choices(context, kind, Some(name), launch, earlier)?;
    ensure!(
        launch.expose_secrets || !exposes(record, hardware),
        "`{name}` is on hardware, and on a simulated platform the host's root can read all its \
         state, for good; keep `--platform sgx`, or give --expose-secrets if you mean that"
    );
    let bundle = Bundle::renew(context, kind, Some(name), (launch, renewal), earlier, None)?;
    // A simulated bundle that has never been seen to run can be taken back.
    let was_simulated =
        placed.is_some_and(|it| !record.superseded.as_ref().unwrap_or(it).evidence.is_hardware());
    ensure!(
        !(was_simulated && bundle.packed.evidence.is_hardware()),
        "the host's root could have put code into the state of `{name}`, which was simulated; \
         start a hardware enclave afresh"
    );
    ensure!(
        record
            .packed
            .as_ref()
            .is_none_or(|it| it.evidence.is_hardware() == bundle.packed.evidence.is_hardware())
            || !roster_path(&context.home, name).exists(),
        "simulated enclaves and hardware ones cannot share a cluster; first run `donjon expel {name}`"
    );
    if bundle.packed.evidence.is_hardware() {
        exposure::withdraw(&context.home, name)?;
    }
    earlier.into_iter().for_each(|earlier| tell_what_is_dropped(earlier, &bundle.packed));
    let current =
        record.packed.replace(bundle.packed.clone()).filter(|_| record.place != Place::Unknown);
    record.superseded =
        record.superseded.take().or(current).filter(|it| it.identity != bundle.packed.identity);
    Ok(bundle)
}

/// Whether the next bundle takes the state of `record` from hardware to a simulated platform.
pub fn exposes(record: &Record, next_is_hardware: bool) -> bool {
    let was_hardware = record.packed.as_ref().is_some_and(|it| it.evidence.is_hardware());
    was_hardware && record.place != Place::Unknown && !next_is_hardware
}

/// An option replaces its earlier values, where a user may have meant to add to them.
fn tell_what_is_dropped(earlier: &Packed, next: &Packed) {
    let options = |Packed { identity, with, .. }: &Packed| {
        let listen = identity.limits.listen_rules().map(|it| format!("--allow-listen {it}"));
        let connect = identity.limits.connect_rules().map(|it| format!("--allow-connect {it}"));
        let programs = with.iter().flatten().map(|it| format!("--with {}", it.display()));
        listen.chain(connect).chain(programs).collect::<BTreeSet<_>>()
    };
    let dropped = Vec::from_iter(&options(earlier) - &options(next));
    if !dropped.is_empty() {
        notice(format!("this takes away {}; give that too to keep it", dropped.join(" ")));
    }
}

/// Without a `kind` it is an upgrade.
pub fn pack(
    context: &Context,
    name: &Name,
    launch: &Launch,
    out: &Path,
    kind: Option<Kind>,
) -> Result<()> {
    write_bundle(context, name, (launch, &Renewal::default()), out, kind)?;
    packing::sweep(context);
    Ok(())
}

fn write_bundle(
    context: &Context,
    name: &Name,
    (launch, renewal): (&Launch, &Renewal),
    out: &Path,
    kind: Option<Kind>,
) -> Result<()> {
    crate::output::spare_private_key(out)?;
    crate::output::keep_apart(Some(out), launch.pin.iter().chain(&launch.runtime))?;
    donjon_admin::cluster::recover_record(context, name)?;
    let mut record = match kind {
        None => Record::require(&context.home, name)?,
        Some(_) => Record::load(&context.home, name)?.unwrap_or_default(),
    };
    let before = record.clone();
    let bundle = supersede(context, name, (launch, renewal), &mut record, kind)?;
    bundle.save(out)?;
    bundle.keep_if_pinned(context, name)?;
    if exposes(&before, bundle.packed.evidence.is_hardware()) {
        exposure::allow(&context.home, name)?;
    }
    note_join(context, name, launch)?;
    record.save(&context.home, name)?;
    let next = match record.superseded {
        Some(_) => format!("once the host has launched it, run `donjon unlock {name}`"),
        None => format!("once the host has launched it, run `donjon connect {name} HOST:PORT`"),
    };
    let Packed { identity, measurement, evidence, .. } = &bundle.packed;
    let (measurement, evidence) =
        (hex::encode(&**measurement), terminal::evidence_kind(evidence.is_hardware()));
    notice(format!("packed {name}: {}; {next}", terminal::summary(identity, evidence)));
    context.report(json!({ "measurement": measurement, "evidence": evidence }), &measurement)
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("deployed").multiple(true).requires("release")
    .args(["env", "env_file", "file", "c_modules", "unset", "before", "check"]))]
pub struct Upgrade {
    /// The enclave
    pub name: Name,
    /// Deploy this release as well, on its own runtime, and go back if it does not come up
    #[arg(value_name = "RELEASE.tar.gz", conflicts_with_all = ["out", "on", "platform", "simulate"])]
    release: Option<PathBuf>,
    /// Write the new bundle here, for a host that uses `donjon launch`
    #[arg(long, value_name = "BUNDLE", conflicts_with = "on")]
    out: Option<PathBuf>,
    #[command(flatten)]
    changes: deploy::Changes,
    #[command(flatten)]
    launch: Launch,
    #[command(flatten)]
    renewal: Renewal,
    #[command(flatten)]
    remote: Remote,
}

impl Upgrade {
    pub fn run(mut self, context: &Context) -> Result<()> {
        self.launch.runtime = self.launch.runtime.or(self.release.clone());
        let upgraded = self.carry_out(context);
        packing::sweep(context);
        upgraded
    }

    fn carry_out(&self, context: &Context) -> Result<()> {
        let Self { name, release, out, changes, launch, renewal, remote } = self;
        unfinished::finish(context, name)?;
        match (out, release) {
            (Some(out), _) => return write_bundle(context, name, (launch, renewal), out, None),
            (None, Some(path)) => {
                release::upgrade(context, name, (launch, renewal), &remote.trust, changes, path)?
            }
            (None, None) => replace_bundle(context, name, (launch, renewal), remote)?,
        }
        crate::cluster::settle(context, name)?;
        site::after_start(context, name)
    }
}

pub fn upgrade(context: &Context, name: &Name, launch: &Launch, remote: &Remote) -> Result<()> {
    replace_bundle(context, name, (launch, &Renewal::default()), remote)
}

fn replace_bundle(
    context: &Context,
    name: &Name,
    (launch, renewal): (&Launch, &Renewal),
    remote: &Remote,
) -> Result<()> {
    donjon_admin::cluster::recover_record(context, name)?;
    let before = Record::require(&context.home, name)?;
    let mut record = before.clone();
    record.trust = remote.trust.over(record.trust)?;
    record.place = match (&before.place, remote.on.clone()) {
        (_, Some(address)) => Place::Served(address),
        (place, None) if *place == place::of_system_store(name) => bail!(
            "`{name}` is this machine's system store; \
             give these options to `donjon system install --name {name}`"
        ),
        (Place::Connected(_) | Place::Unknown, None) => {
            bail!(
                "`{name}` is started by its host; add --out BUNDLE, and have the host launch that. \
                 If the host runs `donjon serve`, give --on instead"
            )
        }
        (place, None) => place.clone(),
    };
    let bundle = supersede(context, name, (launch, renewal), &mut record, None)?;
    let was_running_here = place::runs_here(context, name);
    let was_running = record.place == before.place
        && place::is_stopped(context, name, &before).is_ok_and(|is_stopped| !is_stopped);
    let is_exposed = exposes(&before, bundle.packed.evidence.is_hardware());
    if is_exposed {
        exposure::allow(&context.home, name)?;
    }
    let go_back = |error: anyhow::Error| -> Result<()> {
        if is_exposed {
            exposure::withdraw(&context.home, name)?;
        }
        before.save(&context.home, name)?;
        if let (true, Some(packed)) = (was_running_here, &before.packed) {
            place::launch(context, name, &before, &Bundle::again(context, name, packed)?)?;
        }
        Err(error.context(format!("`{name}` stays as it was")))
    };
    record.save(&context.home, name)?;
    place::stop_here(context, name)?;
    let launched = || place::launch(context, name, &record, &bundle);
    if let Err(error) = terminal::while_waiting(&format!("the host to replace {name}"), launched) {
        return go_back(error);
    }
    // A server that was told to replace the old bundle has no reason to run it.
    record.superseded = None;
    record.save(&context.home, name)?;

    let (moves, stop) = (record.place != before.place, || Task::Stop(name.clone()));
    let mut enclave = context.enclave_with(name, record.clone())?;
    // Once the new host has the key there is no way back to hardware.
    let can_go_back = || !(is_exposed && exposure::has_happened(&context.home, name));
    let mut session = match enclave.open(Opening::Always) {
        Err(error) if moves && error.is_refusal() && can_go_back() => {
            let _ = place::order(context, name, &record, stop());
            let owner = hex::encode(bundle.packed.identity.owner.0);
            notice(format!(
                "to move `{name}`, stop it and copy its sealed folder to \
                 users/{owner}/enclaves/{name}/sealed in the server's DONJON_HOME"
            ));
            return go_back(error.into());
        }
        opened => opened?,
    };
    if moves && is_remote(&before) {
        // The old host may be gone for good.
        let _ = place::order(context, name, &before, stop());
    }
    note_join(context, name, launch)?;
    if let Err(error) = enclave.remember(&mut session, true) {
        logs::show_why_it_ended(&mut enclave, &error);
        ensure!(error.is_interruption(), error);
        let problem = "the workload does not boot in the new enclave; its state is kept, so";
        // A new runtime comes before the release that needs it.
        let runtime =
            |record: &Record| record.packed.as_ref().map(|it| it.identity.runtime.clone());
        ensure!(
            launch.runtime.is_some() || runtime(&before) != runtime(&record),
            "{problem} upgrade again with what it needs, or deploy one that boots"
        );
        notice(format!("{problem} deploy one that does"));
    }
    announce(context, name, "is upgraded", &session)?;
    match was_running.then(|| session.report()) {
        Some(Ok(report)) => check_stopped_in_time(name, &before, &report),
        _ => Ok(()),
    }
}

/// Fails if the workload under the bundle `before` had to be killed, since its last writes may be missing.
pub fn check_stopped_in_time(name: &Name, before: &Record, report: &Report) -> Result<()> {
    let overrun = packed_here(name, before)?.identity.limits.stop_fault();
    ensure!(
        report.last_exit.as_ref().is_none_or(|exit| exit.cause != overrun.message),
        "`{name}` is upgraded, but before that {overrun}"
    );
    Ok(())
}

#[derive(clap::Args)]
pub struct Consent {
    /// Accept state that is older than the last seen, such as a backup
    #[arg(long)]
    restore: bool,
    /// Your word on where Donjon 0.1.0 made that backup: hardware or simulated
    #[arg(long, value_name = "WHERE", requires = "restore", value_parser = options::made_on)]
    made_on: Option<MadeOn>,
    /// Open state from hardware on a simulated platform, whose root can then read all of it
    #[arg(long)]
    expose_secrets: bool,
}

pub fn unlock(context: &Context, name: &Name, consent: &Consent) -> Result<()> {
    // The owner's consent may be just what it lacks.
    if let Err(error) = unfinished::finish(context, name) {
        notice(format!("{error:#}"));
    }
    let mut enclave = context.enclave(name)?;
    if !enclave.is_owned() {
        bail!(donjon_session::Error::Untrusted(format!(
            "only the owner of `{name}` can unlock it"
        )));
    }
    if consent.expose_secrets {
        let (session, _) = enclave.attest()?;
        ensure!(
            !matches!(&session.attested().proof, Proof::Hardware(it) if !it.claims().debug),
            "`{name}` runs on hardware, so there is nothing to expose; leave out --expose-secrets"
        );
        enclave.exposes_secrets = true;
    }
    if consent.restore {
        donjon_admin::cluster::expect_backup(context, name)?;
        enclave.open(Opening::Restore(consent.made_on))?;
        notice("the audit log is that of this state, and lacks whatever was logged after it");
        tell_of_grants(name, &enclave.restoration);
    }
    let (mut session, _) = booted(&mut enclave, Opening::Always)?;
    if consent.restore && !session.attested().identity.kind.runs_code() {
        tell_of_keys(context, name, &session.keys()?)?;
    }
    if enclave.record.superseded.is_some() {
        notice("the host still runs the earlier bundle");
    }
    announce(context, name, "is unlocked", &session)
}

pub fn tell_of_keys(context: &Context, name: &Name, keys: &[KeyInfo]) -> Result<()> {
    const MOST_NAMED: usize = 20;
    let labels = keys.iter().take(MOST_NAMED).map(|key| format!("`{}`", Escaped(&key.label)));
    let labels = Vec::from_iter(labels).join(", ");
    let held = match keys.len() {
        0 => "no keys".into(),
        1 => format!("the key {labels}"),
        2..=MOST_NAMED => format!("the keys {labels}"),
        count => format!("{count} keys, which `donjon key list --in {name}` shows"),
    };
    let since = match donjon_admin::cluster::replicas(context, name)? {
        Some(_) => "it now catches up with its cluster on the keys made and deleted since",
        None => "any key that was deleted since is back, and any that was made since is gone",
    };
    notice(format!("this state has {held}; {since}"));
    Ok(())
}

pub fn tell_of_undone_grants(restoration: &Restoration) {
    for caller in &restoration.undone {
        notice(format!(
            "the grant of `{caller}` in this state was revoked or changed since, and stays so"
        ));
    }
}

fn tell_of_grants(name: &Name, restoration: &Restoration) {
    tell_of_undone_grants(restoration);
    for caller in &restoration.unchecked {
        notice(format!(
            "this state has a grant for `{caller}`, and this machine has no list of grants to \
             check it against; if it was revoked since, run `donjon revoke {name} {caller}`"
        ));
    }
}
