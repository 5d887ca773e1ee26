//! Reaching an enclave that somebody else has launched, and letting callers in.

use anyhow::{Result, bail, ensure};
use donjon_admin::{Opening, local_token};
use donjon_protocol::crypto::{PublicKey, Secret};
use donjon_protocol::grant::{Grant, Operation, Permit};
use donjon_protocol::identity::{Kind, Name, Unlock};
use donjon_protocol::session::Request;
use donjon_session::Error;
use donjon_session::record::{Location, Record, Token, roster_path};

use crate::options::HostOptions;
use crate::{Owner, UsageError, membership, place};

/// Attests the enclave at `address`, and remembers it under `name`. A caller gives its `token`.
pub fn connect(
    owner: &Owner,
    name: &Name,
    address: String,
    host: &HostOptions,
    token: Option<Token>,
) -> Result<()> {
    let _turn = owner.turn(name)?;
    let mut record = Record::load(&owner.home, name)?.unwrap_or_default();
    if let Some(token) = token {
        ensure!(
            record.packed.is_none(),
            "`{name}` is your own enclave here; connect to the other under another name"
        );
        record.token = Some(token);
    }
    ensure!(
        !matches!(record.place, Location::Local { .. }),
        "`{name}` runs on this machine, and needs no `connect`"
    );
    record.trust = host.trust(record.trust)?;
    if record.trust.simulated_host.is_none() && owner.home.host_key().exists() {
        place::trust_this_host(owner, &mut record.trust)?;
    }
    record.place = match record.place {
        Location::Served(_) => Location::Served(address),
        _ => Location::Connected(address),
    };

    let mut enclave = owner.enclave_with(name, record)?;
    enclave.enforce_policy()?;
    let (session, _) = owner.while_waiting(&format!("{name} to answer"), || enclave.attest())?;
    enclave.record.save(&owner.home, name)?;
    // An owner who has not asked for `--unlock owner` expects no further step after a reboot.
    let attested = session.attested();
    let is_implied = !attested.has_sealing_key && attested.identity.unlock == Unlock::Platform;
    let opened = enclave.open(if is_implied { Opening::Routine } else { Opening::Never });
    owner.pass_on_cautions(&mut enclave);
    match opened {
        // The enclave is locked. Its address is saved all the same, and the message names `unlock`.
        Err(Error::Enclave(fault)) if fault.kind == donjon_protocol::fault::FaultKind::Failed => {
            owner.notice(fault.message)
        }
        opened => {
            drop(opened?);
            membership::settle(owner, name)?;
        }
    }
    // A caller keeps the list of replicas, in case this one is down when it next starts.
    if let Some(roster) = session.roster().filter(|_| !enclave.is_owned()) {
        donjon_local_files::save(&roster_path(&owner.home, name), roster)?;
    }
    owner.announce(name, "is attested", &session)
}

/// Lets `caller` use `permits`, with its `own_key` or else with a new key that its token holds.
///
/// `save_token` is given the token's text, and the step that makes the grant. It should have the
/// token on the disk before that step, so that no grant is made whose token is then lost. For a
/// replica, call this within [`membership::changing`].
pub fn grant(
    owner: &Owner,
    name: &Name,
    caller: &Name,
    own_key: Option<PublicKey>,
    permits: Vec<Permit>,
    save_token: impl FnOnce(&str, Box<dyn FnOnce() -> Result<()> + '_>) -> Result<()>,
) -> Result<()> {
    let mut enclave = owner.enclave(name)?;
    let mut session = enclave.open(Opening::Never)?;
    let names_no_module =
        |it: &&Permit| it.operation == Operation::Call && !it.pattern.contains([':', '*']);
    if let (Kind::Beam, Some(permit)) =
        (session.attested().identity.kind, permits.iter().find(names_no_module))
    {
        bail!(UsageError(format!("`{permit}` matches nothing; write call:MODULE:FUNCTION")));
    }
    let secret = Secret::random();
    let key = own_key.unwrap_or(secret.public_key());
    let token = enclave.token(&session, own_key.is_none().then_some(secret)).to_text();
    let grant = Request::Grant(Grant { caller: caller.clone(), key, permits });
    save_token(&token, Box::new(|| Ok(session.command(grant)?)))?;
    if own_key.is_none() {
        local_token::renew(&owner.home, name, caller, &token)?;
    }
    enclave.confirm(&mut session, false)?;
    Ok(())
}
