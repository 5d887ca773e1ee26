//! Sends a workload to an enclave, for a deploy or a run.

use donjon_protocol::session::{CHUNK, Request};
use donjon_protocol::workload::Part;
use donjon_session::{Result, Session};

use crate::workload::Workload;

/// Sends a workload after `opening`, telling `progress` how many of its bytes have gone.
pub(crate) fn upload(
    session: &mut Session,
    opening: Request,
    workload: &Workload,
    mut progress: impl FnMut(u64),
) -> Result<()> {
    session.command(opening)?;
    let (mut batch, mut batched, mut sent) = (Vec::new(), 0, 0);
    workload.each_part(&mut |part| {
        batched += match &part {
            Part::Data(bytes) => {
                sent += bytes.len() as u64;
                bytes.len()
            }
            Part::File(_, path) => path.len() + 8,
            Part::Alias(a, b) | Part::Variable(a, b) => a.len() + b.len() + 8,
        };
        batch.push(part);
        if batched >= CHUNK {
            batched = 0;
            session.send(Request::Parts(std::mem::take(&mut batch)))?;
            progress(sent);
        }
        Ok(())
    })?;
    session.send(Request::Parts(batch))?;
    progress(sent);
    session.send(Request::End)
}
