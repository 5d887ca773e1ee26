//! Gives an enclave the key to its sealed state.

use anyhow::{Result, bail, ensure};
use donjon_admin::{MadeOn, Opening};
use donjon_protocol::identity::Name;
use donjon_session::Proof;

use super::restored_state::{tell_of_grants, tell_of_keys};
use super::{booted, resume};
use crate::{Owner, membership};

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
    if let Err(error) = resume::finish(owner, name) {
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
        enclave
            .open(Opening::Restore(consent.made_on))
            .inspect_err(|_| owner.pass_on_cautions(&mut enclave))?;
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
