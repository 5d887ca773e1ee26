//! The two ways into the sealed store: the platform's sealing key, and the owner.

use donjon_platforms::SealingKey;
use donjon_protocol::crypto::{Nonce, Secret};
use donjon_protocol::fault::Fault;
use donjon_protocol::identity::Unlock;
use donjon_protocol::session::Unlocking;
use donjon_protocol::state::{Protection, StoreKey};

use crate::Enclave;
use crate::deploy::BootPlan;
use crate::progress::CoreState;
use donjon_store::{Sealed, Store, Wrapping};

/// What a named enclave does at boot. State that it cannot open is left as it is.
pub fn unattended(enclave: &'static Enclave) {
    let opened = Sealed::find(&enclave.host, &enclave.identity).and_then(|found| {
        let Some(sealed) = found else { return Ok(Some(CoreState::Empty)) };
        match open_unattended(enclave, &sealed)? {
            Some(store) => adopt(enclave, store).map(|()| None),
            None => Ok(Some(CoreState::Locked { reason: why_locked(enclave, &sealed), sealed })),
        }
    });
    if let Some(state) = opened.unwrap_or_else(|fault| Some(CoreState::Broken(fault))) {
        enclave.enter(state);
    }
}

/// A pinned enclave's owner cannot unlock it, so it opens state of earlier microcode by itself.
/// Any other waits for its owner, who checks the new platform and the state first.
fn open_unattended(enclave: &Enclave, sealed: &Sealed) -> Result<Option<Store>, Fault> {
    let Some(current) = sealing_key(enclave)? else { return Ok(None) };
    let is_pinned = enclave.identity.pin.is_some();
    let earlier = sealed.cpusvn().filter(|it| is_pinned && Some(*it) != current.cpusvn);
    let key = match earlier {
        None if sealed.cpusvn() != current.cpusvn => None,
        None => sealed.unwrap_key(&current.key),
        Some(cpusvn) => {
            enclave.platform.earlier_sealing_key(cpusvn).and_then(|it| sealed.unwrap_key(&it.key))
        }
    };
    let Some(key) = key else { return Ok(None) };
    let mut store = sealed.open(key)?;
    let earlier_cpusvn = sealed.lowest_cpusvn().filter(|it| Some(*it) != current.cpusvn);
    if earlier.is_some() {
        // Whoever breaks the earlier microcode must not read what is written from now on.
        let wrapping = Wrapping { sealing_key: current, earlier_cpusvn };
        store = store.rekey(&enclave.identity, &own_key(), Some(&wrapping))?;
    }
    if let Some(cpusvn) = earlier_cpusvn {
        enclave.lowest_cpusvn.get_or_init(|| cpusvn);
    }
    Ok(Some(store))
}

/// A pinned enclave's owner must not be able to make up its state.
fn own_key() -> StoreKey {
    StoreKey { salt: Nonce::random(), key: Secret::random() }
}

fn why_locked(enclave: &Enclave, sealed: &Sealed) -> &'static str {
    if !sealed.was_sealed_by(&enclave.identity) {
        "its state was sealed under another measurement"
    } else if enclave.identity.unlock == Unlock::Owner {
        "it waits for its owner at each boot"
    } else {
        "the platform's sealing key has changed"
    }
}

fn sealing_key(enclave: &Enclave) -> Result<Option<SealingKey>, Fault> {
    match enclave.identity.unlock {
        Unlock::Platform => enclave.platform.sealing_key(&enclave.host).map(Some),
        Unlock::Owner => Ok(None),
    }
}

pub fn by_owner(enclave: &'static Enclave, keys: Unlocking) -> Result<(), Fault> {
    let Enclave { host, identity, .. } = enclave;
    let _one_at_a_time = enclave.unlocking.lock();
    let pinned = identity.pin.is_some();
    let wrapping = || sealing_key(enclave).map(|key| key.map(Wrapping::from));
    let store = match enclave.state() {
        CoreState::Empty => {
            let key = if pinned { own_key() } else { keys.fresh };
            Store::create(host, identity, &key, wrapping()?.as_ref())?
        }
        CoreState::Locked { reason, .. } if pinned => {
            return Err(Fault::refused(format!(
                "{reason}, and a pinned enclave takes no state from its owner; \
                 run its own bundle where it ran before, or remove it and start it afresh"
            )));
        }
        CoreState::Locked { sealed, .. } => {
            let store = sealed.open(keys.current.ok_or(Fault::failed("the key is missing"))?)?;
            keys.seen.map_or(Ok(()), |seen| store.check(&seen))?;
            let is_alike = Protection::of(&sealed.salt()) == Protection::of(&keys.fresh.salt);
            if is_alike && sealed.was_sealed_by(identity) && !sealed.has_platform_wrap() {
                store
            } else {
                store.rekey(identity, &keys.fresh, wrapping()?.as_ref())?
            }
        }
        CoreState::Broken(fault) => return Err(fault),
        CoreState::Booting | CoreState::Running | CoreState::Restarting | CoreState::Stopped => {
            enclave.flush_audit();
            return Ok(());
        }
    };
    adopt(enclave, store)?;
    enclave.flush_audit();
    Ok(())
}

fn adopt(enclave: &'static Enclave, store: Store) -> Result<(), Fault> {
    enclave.access.restore(&store)?;
    // Members run code in each other. A pinned enclave is none, whatever forged state says.
    if enclave.identity.pin.is_none() {
        enclave.restore_membership(&store)?;
    }
    enclave.audit.restore(&store)?;
    enclave.restore_vitals(&store)?;
    let store = enclave.store.get_or_init(|| store);
    if enclave.is_core_alone {
        enclave.enter(CoreState::Stopped);
        return Ok(());
    }
    if enclave.image.sandbox().is_some() {
        BootPlan::give_up_untried(enclave, store)?;
    }
    enclave.enter(CoreState::Booting);
    crate::spawn("donjon-boot", move || {
        let restored = match enclave.image.sandbox() {
            Some(sandbox) => match sandbox.mount(store) {
                Ok(()) => return enclave.supervise(sandbox, store),
                Err(fault) => Err(fault),
            },
            None if enclave.identity.kind.runs_code() => enclave.folder.restore(store),
            None => Ok(()),
        };
        if let Err(fault) = &restored {
            *enclave.boot_obstacle.lock() =
                Some(enclave.data_failure.get_or_init(|| fault.clone()).clone());
        }
        enclave.settle(
            restored.and_then(|()| BootPlan::plan(enclave, store)?.carry_out(enclave, store)),
        );
    })
}
