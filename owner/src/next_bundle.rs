//! Makes an enclave's next bundle, and has its host launch that in place of the last.

use std::collections::BTreeSet;

use anyhow::{Context as _, Result, bail, ensure};
use donjon_admin::{Opening, exposure};
use donjon_protocol::deploy::Report;
use donjon_protocol::evidence::EvidenceKind;
use donjon_protocol::hosting::Task;
use donjon_protocol::identity::{Kind, Name};
use donjon_session::record::{Location, Packed, Record, roster_path};

use crate::options::{HostOptions, LaunchOptions};
use crate::packing::{self, Bundle};
use crate::records::{check_same_kind, is_remote, packed_here};
use crate::{Owner, join_target, last_log, place};

/// Makes the next bundle of `record`, and expects it from now on. Until it has been seen, the one
/// that last ran is accepted too. Without a `kind`, it inherits all that `launch` leaves open.
pub fn supersede(
    owner: &Owner,
    name: &Name,
    launch: &LaunchOptions,
    record: &mut Record,
    kind: Option<Kind>,
) -> Result<Bundle> {
    let _turn = owner.turn(name)?;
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
            "a pinned enclave takes no state from another; leave it as it is, or destroy its state \
             with `donjon rm {name}` and start it afresh"
        );
    }
    join_target::check(owner, name, launch, kind)?;
    let (_, evidence) = packing::choices(owner, kind, Some(name), launch, earlier)?;
    if let Some(placed) = placed.filter(|_| exposes(record, evidence) && !launch.expose_secrets) {
        bail!(
            "`{name}` is on hardware, and on a simulated platform the host's root can read all its \
             state, for good; keep `--platform {}`, or give --expose-secrets if you mean that",
            placed.identity.platform
        );
    }
    let bundle = Bundle::make(owner, kind, Some(name), launch, earlier, None)?;
    if let (Some(placed), None) = (placed, earlier) {
        check_drops_nothing(owner, name, launch, placed, &bundle.packed)?;
    }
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
    record.superseded = record
        .superseded
        .take()
        .or(current)
        .filter(|it| it.measurement != bundle.packed.measurement);
    Ok(bundle)
}

/// `next` is made of `launch` alone, so an option that is left out would go back to its default.
fn check_drops_nothing(
    owner: &Owner,
    name: &Name,
    launch: &LaunchOptions,
    placed: &Packed,
    next: &Packed,
) -> Result<()> {
    let (kept, _) = packing::choices(owner, next.identity.kind, Some(name), launch, Some(placed))?;
    let has_other_authorities =
        placed.certificates.is_some() && placed.certificates != next.certificates;
    let options = [
        ("its ports or limits", kept.limits != next.identity.limits),
        ("--unlock", kept.unlock != next.identity.unlock),
        ("--coordinator", kept.coordinator != next.identity.coordinator),
        ("--with", placed.with.is_some() && launch.with.is_none()),
        ("--runtime", placed.runtime.is_some() && next.runtime.is_none()),
        ("--certificates", has_other_authorities && launch.certificates.is_none()),
    ];
    let dropped = Vec::from_iter(options.iter().filter(|it| it.1).map(|it| it.0));
    ensure!(
        dropped.is_empty(),
        "`{name}` exists, and this would drop {}; `donjon upgrade {name} --out FILE` packs it and \
         keeps its options",
        dropped.join(" and ")
    );
    Ok(())
}

/// Whether the next bundle takes the state of `record` from hardware to a simulated platform.
pub fn exposes(record: &Record, next: EvidenceKind) -> bool {
    let was_hardware = record.packed.as_ref().is_some_and(|it| it.evidence.is_hardware());
    was_hardware && record.place != Location::Unknown && !next.is_hardware()
}

/// For before the old bundle is stopped, since the new one opens its state only with its coordinator.
pub fn check_coordinator(owner: &Owner, name: &Name, next: &Record) -> Result<()> {
    let checked = owner.enclave_with(name, next.clone())?.check_coordinator();
    checked.with_context(|| {
        format!("`{name}` stays as it was; --coordinator names another, or `none`")
    })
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

pub fn replace_bundle(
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
        (Location::Connected(_) | Location::Unknown, None)
            if before.packed.as_ref().is_some_and(packing::boots_from_disk) =>
        {
            bail!("`{name}` boots from a disk; add --disk-image FILE, and have the VM boot that")
        }
        (Location::Connected(_) | Location::Unknown, None) => {
            bail!(
                "`{name}` is started by its host; add --out BUNDLE, and have the host launch that. \
                 If the host runs `donjon serve`, give --on instead"
            )
        }
        (place, None) => place.clone(),
    };
    let bundle = supersede(owner, name, launch, &mut record, None)?;
    check_coordinator(owner, name, &record)?;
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
        let mut enclave = owner.enclave_with(name, before.clone())?;
        // The coordinator expects the new bundle by now. Until it hears again, a boot waits for the owner.
        if enclave.has_unfinished_enrolment()? {
            let _ = enclave.open(Opening::Always);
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
    let opened = enclave.open(Opening::Always);
    owner.pass_on_cautions(&mut enclave);
    let mut session = match opened {
        Err(error) if moves && error.is_refusal() && can_go_back() => {
            let _ = place::order(owner, name, &record, stop());
            let user = hex::encode(bundle.packed.identity.owner.0);
            owner.notice(format!(
                "to move `{name}`, stop it and copy its sealed folder to \
                 users/{user}/enclaves/{name}/sealed in the server's DONJON_HOME"
            ));
            return go_back(error.into());
        }
        opened => opened.with_context(|| {
            format!("`{name}` has its new bundle, and stays locked until `donjon unlock {name}`")
        })?,
    };
    if moves && is_remote(&before) {
        // The old host may be gone for good.
        let _ = place::order(owner, name, &before, stop());
    }
    join_target::save(owner, name, launch)?;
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
