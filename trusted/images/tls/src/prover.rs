//! Answers visitors who ask for proof. A quote takes milliseconds, so no worker waits for one.

use std::sync::{Arc, mpsc};

use donjon_core::Core;
use donjon_protocol::encoding::frame;
use donjon_protocol::evidence::Binding;
use donjon_protocol::sites::{PROOF_EXPORTER_LABEL, SiteProof, proof_binding};

use crate::end::{End, Input};
use crate::site::Site;

const QUEUE: usize = 32;

pub struct Prover(mpsc::SyncSender<(End, Arc<Site>)>);

impl Prover {
    pub fn start(core: &'static Core) -> std::io::Result<Self> {
        let (queue, visitors) = mpsc::sync_channel::<(End, Arc<Site>)>(QUEUE);
        crate::crew::spawn("tls-prover", move || {
            for (mut end, site) in visitors {
                // A proof fits a socket's buffer, so a visitor who does not read holds no one up.
                if let Some(proof) = prove(core, &end, &site) {
                    end.send(&frame(&proof));
                    end.close_output(&Input::Ended);
                }
            }
        })?;
        Ok(Self(queue))
    }

    /// Gives false if too many are waiting.
    pub fn enqueue(&self, end: End, site: Arc<Site>) -> bool {
        self.0.try_send((end, site)).is_ok()
    }
}

fn prove(core: &Core, end: &End, site: &Site) -> Option<SiteProof> {
    let exporter = end.tls.as_ref()?.export_keying_material([0; 32], PROOF_EXPORTER_LABEL, None);
    let binding = proof_binding(&Binding(exporter.ok()?), &site.keys);
    let attestation = core.attester.attest(&binding).ok()?;
    Some(SiteProof { attestation, keys: site.keys.clone() })
}
