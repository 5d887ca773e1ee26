//! Answers visitors who ask for proof. A quote takes milliseconds, so no worker waits for one.

use std::sync::{Arc, mpsc};

use donjon_core::Core;
use donjon_protocol::encoding::frame;
use donjon_protocol::evidence::Binding;
use donjon_protocol::sites::{PROOF_EXPORTER_LABEL, SiteProof, proof_binding};

use crate::end::{ReadState, StreamEnd};
use crate::site::PreparedSite;

const QUEUE: usize = 32;

pub struct Prover(mpsc::SyncSender<(StreamEnd, Arc<PreparedSite>)>);

impl Prover {
    pub fn start(core: &'static Core) -> std::io::Result<Self> {
        let (queue, visitors) = mpsc::sync_channel::<(StreamEnd, Arc<PreparedSite>)>(QUEUE);
        crate::pool::spawn("tls-prover", move || {
            for (mut end, site) in visitors {
                // A proof fits a socket's buffer, so a visitor who does not read holds no one up.
                if let Some(proof) = prove(core, &end, &site) {
                    end.send(&frame(&proof));
                    end.close_output(&ReadState::Ended);
                }
            }
        })?;
        Ok(Self(queue))
    }

    /// Returns false if too many are waiting.
    pub fn enqueue(&self, end: StreamEnd, site: Arc<PreparedSite>) -> bool {
        self.0.try_send((end, site)).is_ok()
    }
}

fn prove(core: &Core, end: &StreamEnd, site: &PreparedSite) -> Option<SiteProof> {
    let exporter = end.tls.as_ref()?.export_keying_material([0; 32], PROOF_EXPORTER_LABEL, None);
    let binding = proof_binding(&Binding(exporter.ok()?), &site.keys);
    let attestation = core.attester.attest(&binding).ok()?;
    Some(SiteProof { attestation, keys: site.keys.clone() })
}
