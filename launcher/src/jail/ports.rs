//! TCP ports, and the host's abstract sockets, by Landlock.

use landlock::{
    AccessNet, NetPort, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetError, RulesetStatus,
    Scope,
};

use super::JailPlan;
pub use super::sys::landlock_version;
use crate::{Error, Result};

/// The operator's consent to run where a protection is missing.
pub const WEAK_SANDBOX_VARIABLE: &str = "DONJON_WEAK_SANDBOX";

#[derive(Debug, thiserror::Error)]
pub enum MissingProtection {
    #[error(
        "this kernel cannot limit which ports are connected to: that takes Landlock, in Linux 6.7"
    )]
    Ports,
    #[error(
        "this kernel cannot keep the enclave from the host's abstract sockets: that takes Landlock, in Linux 6.12"
    )]
    AbstractSockets,
}

/// What this kernel lacks for such an enclave. One that opens no connections needs no Landlock, for
/// the system call filter confines it.
pub fn missing_protection(
    landlock_version: i64,
    connects: bool,
    makes_unix_sockets: bool,
) -> Option<MissingProtection> {
    match landlock_version {
        ..4 if connects || makes_unix_sockets => Some(MissingProtection::Ports),
        ..6 if makes_unix_sockets => Some(MissingProtection::AbstractSockets),
        _ => None,
    }
}

pub fn restrict(plan: &JailPlan) -> Result<()> {
    // The launcher has refused, or has been told to accept, what an older kernel leaves out.
    if landlock_version() < 4 {
        return Ok(());
    }
    let listen = plan.listen.iter().map(|port| NetPort::new(*port, AccessNet::BindTcp));
    let connect = plan.connect.iter().map(|port| NetPort::new(*port, AccessNet::ConnectTcp));
    let restricted = (|| {
        Ruleset::default()
            .handle_access(AccessNet::BindTcp | AccessNet::ConnectTcp)?
            .scope(Scope::AbstractUnixSocket | Scope::Signal)?
            .create()?
            .add_rules(listen.chain(connect).map(Ok::<_, RulesetError>))?
            .restrict_self()
    })();
    match restricted {
        Ok(status) if status.ruleset != RulesetStatus::NotEnforced => Ok(()),
        Ok(_) => Err(Error::Unusable("cannot limit ports: Landlock is not enforced".into())),
        Err(error) => Err(Error::Unusable(format!("cannot limit ports: {error}"))),
    }
}
