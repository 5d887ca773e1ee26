//! The steps of a restore that follow the host's change of the sealed folder. Each can be repeated.

use anyhow::{Context as _, Result};
use donjon_admin::{Enclave, Opening, cluster, exposure, local_token};
use donjon_host::launcher::Quota;
use donjon_host::standalone::restore;
use donjon_protocol::crypto::Secret;
use donjon_protocol::fault::FaultKind;
use donjon_protocol::grant::Grant;
use donjon_protocol::identity::{Kind, Name};
use donjon_protocol::session::Request;
use donjon_session::Session;
use donjon_session::host_client::HostKind;
use donjon_session::record::{Location, Record};

use super::booted;
use super::restored_state::{tell_of_keys, tell_of_undone_grants};
use super::unfinished::{Restoring, Unfinished};
use crate::packing::Bundle;
use crate::records::packed_here;
use crate::{Owner, place, status};

impl Restoring {
    pub fn resume(self, owner: &Owner, name: &Name) -> Result<()> {
        if !self.is_in_place {
            let moves = Record::load(&owner.home, name)?
                .is_none_or(|it| address_of(&it.place) != address_of(&self.record.place));
            match self.ask_host(owner, name) {
                Ok(Some(host)) => self.adopt(owner, name, host)?,
                Err(error) if !moves => return Err(error),
                // The old state is where it was.
                _ => return Unfinished::clear(owner, name),
            }
        }
        owner.notice(format!("finishing the restore of `{name}`, which was interrupted"));
        open(owner, name).map(drop)
    }

    /// `None` if the files are not in place. A host that lies gains nothing: only the backup's
    /// state includes its mark.
    pub fn ask_host(&self, owner: &Owner, name: &Name) -> Result<Option<HostKind>> {
        let Self { record, id, .. } = self;
        if let Location::Local { .. } = record.place {
            let folder = owner.home.enclave(name);
            restore::tidy(&folder, &Quota::unlimited())?;
            return match restore::confirm(&folder, *id) {
                Err(fault) if fault.kind == FaultKind::Missing => Ok(None),
                other => Ok(other.map(|()| Some(HostKind::Serve))?),
            };
        }
        let host_client = owner.host_client(&record.address(&owner.home, name)?)?;
        let hosts = place::expected_hosts(&record.trust, record.packed.as_ref())?;
        Ok(host_client.restored(&owner.owner_key()?, &hosts, name, *id)?)
    }

    /// From here on this machine expects the backup's bundle and state, and no other.
    pub fn adopt(mut self, owner: &Owner, name: &Name, host: HostKind) -> Result<()> {
        if let Some(address) = address_of(&self.record.place).cloned() {
            self.record.place = match host {
                HostKind::Serve => Location::Served(address),
                HostKind::Launch => Location::Connected(address),
            };
        }
        let has_moved = |it: &Record| address_of(&it.place) != address_of(&self.record.place);
        if let Some(before) = Record::load(&owner.home, name)?.filter(has_moved)
            && let Err(error) = stop_left_behind(&owner.impatient(), name, before)
        {
            owner.notice(format!("`{name}` may still run where it was: {error:#}"));
        }
        match self.is_exposed {
            true => exposure::allow(&owner.home, name)?,
            false => exposure::withdraw(&owner.home, name)?,
        }
        cluster::expect_backup(owner, name)?;
        owner.enclave_with(name, self.record.clone())?.expect_backup(&self.mark)?;
        self.record.save(&owner.home, name)?;
        Unfinished::Restore(Self { is_in_place: true, ..self }.into()).save(owner, name)
    }
}

fn stop_left_behind(owner: &Owner, name: &Name, before: Record) -> Result<()> {
    if before.place == Location::Unknown || place::is_stopped(owner, name, &before)? {
        return Ok(());
    }
    // Two addresses may lead to one host, where the enclave is locked by now.
    if address_of(&before.place).is_some() {
        owner.enclave_with(name, before.clone())?.open(Opening::Never)?;
    }
    place::stop(owner, name, &before)
}

fn address_of(place: &Location) -> Option<&String> {
    match place {
        Location::Served(address) | Location::Connected(address) => Some(address),
        Location::Local { .. } | Location::Unknown => None,
    }
}

/// Gives the restored state its key, and boots the workload.
pub fn open(owner: &Owner, name: &Name) -> Result<Session> {
    let mut enclave = owner.enclave(name)?;
    enclave.restores_backup = true;
    let record = enclave.record.clone();
    if place::is_stopped(owner, name, &record)? {
        let bundle = Bundle::again(owner, name, packed_here(name, &record)?)?;
        // Nothing is served before the grants are put right.
        let _core = place::launch_core(owner, name, &record, &bundle)?;
        open_and_renew(owner, &mut enclave)?;
        place::stop(owner, name, &record)?;
        place::launch(owner, name, &record, &bundle)?;
    }
    open_and_renew(owner, &mut enclave)?;
    // A machine that is new to the cluster has only now heard of it.
    cluster::expect_backup(owner, name)?;
    Unfinished::clear(owner, name)?;
    enclave.restores_backup = false;
    tell_of_undone_grants(owner, &enclave.restoration);
    let (mut session, _) = booted(owner, &mut enclave, Opening::Always).with_context(|| {
        format!("the state of `{name}` is restored, but its workload is not up")
    })?;
    status::note_release(owner, name, &session.report()?);
    if !session.attested().identity.kind.runs_code() {
        tell_of_keys(owner, name, &session.keys()?)?;
    }
    Ok(session)
}

pub fn has_local_token(record: &Record) -> bool {
    let is_lua = record.packed.as_ref().is_some_and(|it| it.identity.kind == Kind::Lua);
    is_lua || matches!(record.place, Location::Local { .. })
}

/// The backup's local token may have been lost with its machine, so its grant passes to a new one.
fn open_and_renew(owner: &Owner, enclave: &mut Enclave) -> Result<()> {
    let (mut session, home) = (enclave.open(Opening::Always)?, &owner.home);
    let own = local_token::read(home, &enclave.name).and_then(|it| Some(it.key?.public_key()));
    let granted =
        session.grants()?.into_iter().find(|it| it.caller.as_str() == local_token::CALLER);
    let is_lost = |it: &Grant| has_local_token(&enclave.record) && Some(it.key) != own;
    let Some(grant) = granted.filter(is_lost) else { return Ok(()) };
    let secret = Secret::random();
    session.command(Request::Grant(Grant { key: secret.public_key(), ..grant }))?;
    enclave.confirm(&mut session, false)?;
    let token = enclave.token(&session, Some(secret)).to_text();
    Ok(donjon_local_files::replace(&local_token::path(home, &enclave.name), token.as_bytes())?)
}
