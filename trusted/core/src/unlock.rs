//! The two ways into the sealed store: the platform's sealing key, and the owner.

use donjon_protocol::crypto::{Nonce, Secret};
use donjon_protocol::fault::Fault;
use donjon_protocol::identity::Unlock;
use donjon_protocol::session::Unlocking;
use donjon_protocol::state::StoreKey;

use crate::Enclave;
use crate::deploy::Boot;
use crate::progress::State;
use crate::store::{Sealed, Store};

/// What a named enclave does at boot. State that it cannot open is left as it is.
pub fn unattended(enclave: &'static Enclave) {
    let opened = Sealed::find(&enclave.host, &enclave.identity).and_then(|found| {
        let Some(sealed) = found else { return Ok(Some(State::Empty)) };
        match sealing_key(enclave)?.and_then(|key| sealed.unwrap_key(&key)) {
            Some(key) => adopt(enclave, sealed.open(key)?).map(|()| None),
            None => Ok(Some(State::Locked { reason: why_locked(enclave, &sealed), sealed })),
        }
    });
    if let Some(state) = opened.unwrap_or_else(|fault| Some(State::Broken(fault))) {
        enclave.enter(state);
    }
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

fn sealing_key(enclave: &Enclave) -> Result<Option<Secret>, Fault> {
    match enclave.identity.unlock {
        Unlock::Platform => enclave.platform.sealing_key(&enclave.host).map(Some),
        Unlock::Owner => Ok(None),
    }
}

pub fn by_owner(enclave: &'static Enclave, keys: Unlocking) -> Result<(), Fault> {
    let Enclave { host, identity, .. } = enclave;
    let _one_at_a_time = enclave.unlocking.lock();
    let pinned = identity.pin.is_some();
    let store = match enclave.state() {
        State::Empty => {
            // A pinned enclave's owner must not be able to make up its state.
            let own_key = || StoreKey { salt: Nonce::random(), key: Secret::random() };
            let key = if pinned { own_key() } else { keys.fresh };
            Store::create(host, identity, &key, sealing_key(enclave)?.as_ref())?
        }
        State::Locked { reason, .. } if pinned => {
            return Err(Fault::refused(format!(
                "{reason}, and a pinned enclave takes no state from its owner; \
                 remove it and start it afresh"
            )));
        }
        State::Locked { sealed, .. } => {
            let store = sealed.open(keys.current.ok_or(Fault::failed("the key is missing"))?)?;
            keys.seen.map_or(Ok(()), |seen| store.check(&seen))?;
            if sealed.was_sealed_by(identity) && !sealed.has_platform_wrap() {
                store
            } else {
                store.rekey(identity, &keys.fresh, sealing_key(enclave)?.as_ref())?
            }
        }
        State::Broken(fault) => return Err(fault),
        State::Booting | State::Running | State::Restarting => return Ok(()),
    };
    adopt(enclave, store)?;
    enclave.flush_audit();
    Ok(())
}

fn adopt(enclave: &'static Enclave, store: Store) -> Result<(), Fault> {
    enclave.access.restore(&store)?;
    enclave.restore_membership(&store)?;
    enclave.audit.restore(&store)?;
    enclave.logs.restore(&store)?;
    let store = enclave.store.get_or_init(|| store);
    enclave.enter(State::Booting);
    crate::spawn("donjon-boot", move || {
        let restored = match enclave.image.sandbox() {
            Some(sandbox) => match sandbox.mount(store) {
                Ok(()) => return enclave.supervise(sandbox, store),
                Err(fault) => Err(fault),
            },
            None if enclave.identity.kind.runs_code() => enclave.folder.restore(store),
            None => Ok(()),
        };
        enclave
            .settle(restored.and_then(|()| Boot::plan(enclave, store)?.carry_out(enclave, store)));
    })
}
