//! `donjon status`: how one enclave is doing.

use anyhow::Result;
use donjon_client::Opening;
use donjon_client::record::{Place, Record};
use donjon_protocol::control::Phase;
use donjon_protocol::identity::Name;
use donjon_protocol::text::Escaped;
use serde_json::json;

use super::machine;
use crate::context::Context;
use crate::place;

pub fn status(context: &Context, name: &Name) -> Result<()> {
    let record = Record::require(&context.home, name)?;
    let phase = match (place::standing_here(context, name), &record.place) {
        (Some(standing), _) => standing.phase,
        (None, Place::Local { .. } | Place::Unknown) => Phase::Stopped,
        (None, _) if record.packed.is_some() => machine::inspect(context, name, &record)?.phase,
        // Its host tells only the owner, but a session shows it.
        (None, _) => Phase::Running,
    };
    // The state is the host's word. Whether writes are stored is the enclave's.
    let failure = match phase {
        Phase::Starting | Phase::Running | Phase::Restarting => {
            let mut enclave = context.enclave_with(name, record)?;
            let mut session = enclave.open(Opening::Never)?;
            enclave.storage_failure(&mut session)?.map(|fault| fault.message)
        }
        _ => None,
    };
    let mut text = format!("{name} is {}", phase.name());
    if let Some(why) = &failure {
        text += &format!(", but cannot store every change: {}", Escaped(why));
    }
    let report =
        json!({ "name": name.as_str(), "state": phase.name(), "storage_failure": failure });
    context.report(report, text)
}
