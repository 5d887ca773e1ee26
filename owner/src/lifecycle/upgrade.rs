//! Giving an enclave a new bundle, and then its state: `pack`, `upgrade` and `unlock`.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use donjon_admin::{MadeOn, Opening, Restoration, exposure};
use donjon_protocol::deploy::Report;
use donjon_protocol::evidence::EvidenceKind;
use donjon_protocol::hosting::Task;
use donjon_protocol::identity::{Kind, Name};
use donjon_protocol::keys::KeyInfo;
use donjon_protocol::text::Escaped;
use donjon_session::Proof;
use donjon_session::record::{Location, Packed, Record, roster_path};

use super::{
    booted, check_join, check_same_kind, is_remote, note_join, packed_here, release, unfinished,
};
use crate::deploy::Changes;
use crate::options::{HostOptions, LaunchOptions};
use crate::packing::{self, Bundle};
use crate::{Owner, last_log, membership, place, sites};

/// Makes the next bundle of `record`, and expects it from now on. Until it has been seen, the one
/// that last ran is accepted too. Without a `kind`, it inherits all that `launch` leaves open.
pub fn supersede(
    owner: &Owner,
    name: &Name,
    launch: &LaunchOptions,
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
    let placed = record.packed.as_ref().filter(|_| record.place != Location::Unknown);
    placed.map_or(Ok(()), |placed| check_same_kind(name, placed, kind))?;
    if earlier.is_some_and(|earlier| earlier.identity.pin.is_some() || launch.pin.is_some()) {
        bail!(
            "a pinned enclave takes no state from another; `donjon rm {name}`, and start it afresh"
        );
    }
    check_join(owner, name, launch, kind)?;
    let (_, evidence) = packing::choices(owner, kind, Some(name), launch, earlier)?;
    if let Some(placed) = placed.filter(|_| exposes(record, evidence) && !launch.expose_secrets) {
        bail!(
            "`{name}` is on hardware, and on a simulated platform the host's root can read all its \
             state, for good; keep `--platform {}`, or give --expose-secrets if you mean that",
            placed.identity.platform
        );
    }
    let bundle = Bundle::make(owner, kind, Some(name), launch, earlier, None)?;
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
            || !roster_path(&owner.home, name).exists(),
        "simulated enclaves and hardware ones cannot share a cluster; first run `donjon expel {name}`"
    );
    if bundle.packed.evidence.is_hardware() {
        exposure::withdraw(&owner.home, name)?;
    }
    earlier.into_iter().for_each(|earlier| tell_what_is_dropped(owner, earlier, &bundle.packed));
    let current =
        record.packed.replace(bundle.packed.clone()).filter(|_| record.place != Location::Unknown);
    record.superseded =
        record.superseded.take().or(current).filter(|it| it.identity != bundle.packed.identity);
    Ok(bundle)
}

/// Whether the next bundle takes the state of `record` from hardware to a simulated platform.
pub fn exposes(record: &Record, next: EvidenceKind) -> bool {
    let was_hardware = record.packed.as_ref().is_some_and(|it| it.evidence.is_hardware());
    was_hardware && record.place != Location::Unknown && !next.is_hardware()
}

/// An option replaces its earlier values, where a user may have meant to add to them.
fn tell_what_is_dropped(owner: &Owner, earlier: &Packed, next: &Packed) {
    let options = |Packed { identity, with, .. }: &Packed| {
        let listen = identity.limits.listen_rules().map(|it| format!("--allow-listen {it}"));
        let connect = identity.limits.connect_rules().map(|it| format!("--allow-connect {it}"));
        let programs = with.iter().flatten().map(|it| format!("--with {}", it.display()));
        listen.chain(connect).chain(programs).collect::<BTreeSet<_>>()
    };
    let dropped = Vec::from_iter(&options(earlier) - &options(next));
    if !dropped.is_empty() {
        owner.notice(format!("this takes away {}; give that too to keep it", dropped.join(" ")));
    }
}

/// Writes a bundle to `out`, for a host that uses `donjon launch`, and gives the enclave's record as
/// it is then. Without a `kind`, it is the next bundle of an enclave that exists.
pub fn pack(
    owner: &Owner,
    kind: Option<Kind>,
    name: &Name,
    launch: &LaunchOptions,
    out: &Path,
) -> Result<Record> {
    let _turn = owner.turn(name)?;
    let packed = write_bundle(owner, kind, name, launch, out);
    packing::sweep(owner);
    packed
}

fn write_bundle(
    owner: &Owner,
    kind: Option<Kind>,
    name: &Name,
    launch: &LaunchOptions,
    out: &Path,
) -> Result<Record> {
    if kind.is_none() {
        unfinished::finish(owner, name)?;
    }
    donjon_admin::cluster::recover_record(owner, name)?;
    let mut record = match kind {
        None => Record::require(&owner.home, name)?,
        Some(_) => Record::load(&owner.home, name)?.unwrap_or_default(),
    };
    let before = record.clone();
    let bundle = supersede(owner, name, launch, &mut record, kind)?;
    bundle.save(out)?;
    bundle.keep_if_pinned(owner, name)?;
    if exposes(&before, bundle.packed.evidence) {
        exposure::allow(&owner.home, name)?;
    }
    note_join(owner, name, launch)?;
    record.save(&owner.home, name)?;
    Ok(record)
}

/// Has the enclave's host launch a new bundle, and gives that the enclave's state. With a `release`,
/// that is deployed too, on its own runtime, and both are taken back if it does not come up.
pub fn upgrade(
    owner: &Owner,
    name: &Name,
    launch: &LaunchOptions,
    host: &HostOptions,
    release: Option<(&Path, &Changes)>,
) -> Result<()> {
    let _turn = owner.turn(name)?;
    let upgraded = unfinished::finish(owner, name).and_then(|()| {
        match release {
            Some((path, changes)) => {
                let runtime = launch.runtime.clone().or(Some(path.into()));
                let launch = &LaunchOptions { runtime, ..launch.clone() };
                release::upgrade(owner, name, launch, host, changes, path)?
            }
            None => replace_bundle(owner, name, launch, host)?,
        }
        membership::settle(owner, name)?;
        sites::after_start(owner, name)
    });
    packing::sweep(owner);
    upgraded
}

pub(crate) fn replace_bundle(
    owner: &Owner,
    name: &Name,
    launch: &LaunchOptions,
    host: &HostOptions,
) -> Result<()> {
    donjon_admin::cluster::recover_record(owner, name)?;
    let before = Record::require(&owner.home, name)?;
    let mut record = before.clone();
    record.trust = host.trust(record.trust)?;
    record.place = match (&before.place, host.on.clone()) {
        (_, Some(address)) => Location::Served(address),
        (place, None) if *place == place::of_system_store(name) => bail!(
            "`{name}` is this machine's system store; \
             give these options to `donjon system install --name {name}`"
        ),
        (Location::Connected(_) | Location::Unknown, None) => {
            bail!(
                "`{name}` is started by its host; add --out BUNDLE, and have the host launch that. \
                 If the host runs `donjon serve`, give --on instead"
            )
        }
        (place, None) => place.clone(),
    };
    let bundle = supersede(owner, name, launch, &mut record, None)?;
    let was_running_here = place::runs_here(owner, name);
    let was_running = record.place == before.place
        && place::is_stopped(owner, name, &before).is_ok_and(|is_stopped| !is_stopped);
    let is_exposed = exposes(&before, bundle.packed.evidence);
    if is_exposed {
        exposure::allow(&owner.home, name)?;
    }
    let go_back = |error: anyhow::Error| -> Result<()> {
        if is_exposed {
            exposure::withdraw(&owner.home, name)?;
        }
        before.save(&owner.home, name)?;
        if let (true, Some(packed)) = (was_running_here, &before.packed) {
            place::launch(owner, name, &before, &Bundle::again(owner, name, packed)?)?;
        }
        Err(error.context(format!("`{name}` stays as it was")))
    };
    record.save(&owner.home, name)?;
    place::stop_here(owner, name)?;
    let launched = || place::launch(owner, name, &record, &bundle);
    if let Err(error) = owner.while_waiting(&format!("the host to replace {name}"), launched) {
        return go_back(error);
    }
    // The host has agreed to replace the old bundle, so that is no longer accepted.
    record.superseded = None;
    record.save(&owner.home, name)?;

    let (moves, stop) = (record.place != before.place, || Task::Stop(name.clone()));
    let mut enclave = owner.enclave_with(name, record.clone())?;
    // Once the new host has the key there is no way back to hardware.
    let can_go_back = || !(is_exposed && exposure::has_happened(&owner.home, name));
    let mut session = match enclave.open(Opening::Always) {
        Err(error) if moves && error.is_refusal() && can_go_back() => {
            let _ = place::order(owner, name, &record, stop());
            let user = hex::encode(bundle.packed.identity.owner.0);
            owner.notice(format!(
                "to move `{name}`, stop it and copy its sealed folder to \
                 users/{user}/enclaves/{name}/sealed in the server's DONJON_HOME"
            ));
            return go_back(error.into());
        }
        opened => opened?,
    };
    if moves && is_remote(&before) {
        // The old host may be gone for good.
        let _ = place::order(owner, name, &before, stop());
    }
    note_join(owner, name, launch)?;
    if let Err(error) = enclave.remember(&mut session, true) {
        last_log::show_why_it_ended(owner, &mut enclave, &error);
        ensure!(error.is_interruption(), error);
        let problem = "the workload does not boot in the new enclave; its state is kept, so";
        // A new runtime comes before the release that needs it.
        let runtime =
            |record: &Record| record.packed.as_ref().map(|it| it.identity.runtime.clone());
        ensure!(
            launch.runtime.is_some() || runtime(&before) != runtime(&record),
            "{problem} upgrade again with what it needs, or deploy one that boots"
        );
        owner.notice(format!("{problem} deploy one that does"));
    }
    owner.announce(name, "is upgraded", &session)?;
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

/// What the owner consents to. Each field is the option of the same name of `donjon unlock`.
#[derive(Default)]
pub struct UnlockOptions {
    pub restore: bool,
    pub made_on: Option<MadeOn>,
    pub expose_secrets: bool,
}

pub fn unlock(owner: &Owner, name: &Name, consent: &UnlockOptions) -> Result<()> {
    let _turn = owner.turn(name)?;
    // An unfinished change may have failed for want of this very consent, so that is no error.
    if let Err(error) = unfinished::finish(owner, name) {
        owner.notice(format!("{error:#}"));
    }
    let mut enclave = owner.enclave(name)?;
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
        donjon_admin::cluster::expect_backup(owner, name)?;
        enclave.open(Opening::Restore(consent.made_on))?;
        owner.notice("the audit log is that of this state, and lacks whatever was logged after it");
        tell_of_grants(owner, name, &enclave.restoration);
    }
    let (mut session, _) = booted(owner, &mut enclave, Opening::Always)?;
    if consent.restore && !session.attested().identity.kind.runs_code() {
        tell_of_keys(owner, name, &session.keys()?)?;
    }
    if enclave.record.superseded.is_some() {
        owner.notice("the host still runs the earlier bundle");
    }
    owner.announce(name, "is unlocked", &session)?;
    membership::settle(owner, name)
}

pub fn tell_of_keys(owner: &Owner, name: &Name, keys: &[KeyInfo]) -> Result<()> {
    const MOST_NAMED: usize = 20;
    let labels = keys.iter().take(MOST_NAMED).map(|key| format!("`{}`", Escaped(&key.label)));
    let labels = Vec::from_iter(labels).join(", ");
    let held = match keys.len() {
        0 => "no keys".into(),
        1 => format!("the key {labels}"),
        2..=MOST_NAMED => format!("the keys {labels}"),
        count => format!("{count} keys, which `donjon key list --in {name}` shows"),
    };
    let since = match donjon_admin::cluster::replicas(owner, name)? {
        Some(_) => "it now catches up with its cluster on the keys made and deleted since",
        None => "any key that was deleted since is back, and any that was made since is gone",
    };
    owner.notice(format!("this state has {held}; {since}"));
    Ok(())
}

pub fn tell_of_undone_grants(owner: &Owner, restoration: &Restoration) {
    for caller in &restoration.undone {
        owner.notice(format!(
            "the grant of `{caller}` in this state was revoked or changed since, and stays so"
        ));
    }
}

fn tell_of_grants(owner: &Owner, name: &Name, restoration: &Restoration) {
    tell_of_undone_grants(owner, restoration);
    for caller in &restoration.unchecked {
        owner.notice(format!(
            "this state has a grant for `{caller}`, and this machine has no list of grants to \
             check it against; if it was revoked since, run `donjon revoke {name} {caller}`"
        ));
    }
}
