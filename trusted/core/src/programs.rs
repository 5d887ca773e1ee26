//! Runs the owner's programs in the workload's sandbox: `exec`, `cp` and `deploy --before`.
//!
//! The sandbox's first process speaks the session's own messages. Only those that belong to a
//! program's streams are passed on.

use std::io::Write;
use std::os::unix::net::UnixStream;

use donjon_protocol::encoding::{frame, read_frame};
use donjon_protocol::exec::{Exec, PIECE};
use donjon_protocol::fault::Fault;
use donjon_protocol::session::{Answer, Request};

use crate::common::CommonParts;
use crate::deploy::Deployed;
use crate::output::WorkloadOutput;
use crate::sandbox::WorkloadSandbox;

pub struct OwnerPrograms {
    pub common: CommonParts,
    pub deployed: &'static Deployed,
    pub output: &'static WorkloadOutput,
}

impl OwnerPrograms {
    /// `what` names, for the fault, the features that need the sandbox.
    pub fn require_sandbox(&self, what: &str) -> Result<&'static dyn WorkloadSandbox, Fault> {
        let CommonParts { identity, image, .. } = self.common;
        image.sandbox.ok_or_else(|| {
            Fault::failed(match identity.kind.runs_code() {
                true => format!(
                    "{what} are not available on {}, where an enclave is one process",
                    identity.platform
                ),
                false => format!(
                    "{what} are not available in a {} enclave, which has no files or programs",
                    identity.kind
                ),
            })
        })
    }

    pub fn start(&self, exec: Exec) -> Result<UnixStream, Fault> {
        self.require_sandbox("programs")?.exec(exec, self.deployed.variables.lock().clone())
    }

    /// Runs the command of `deploy --before`, whose output goes to the log.
    pub fn run_before(&self, command: &str) -> Result<(), Fault> {
        let words = ["sh", "-c", command].map(String::from);
        // A restart kills only the programs that are running at that moment. So the state is
        // checked on both sides of the start.
        self.common.state.require_booting()?;
        let program = self.start(Exec::Program(words.into(), None))?;
        self.common.state.require_booting()?;
        let _ = (&program).write_all(&frame(&Request::End));
        let print = |answer| {
            if let Answer::Output(stream, bytes) = answer {
                self.output.print(stream, &bytes);
            }
        };
        match each_answer(&program, print)? {
            0 => Ok(()),
            status => {
                Err(Fault::failed(format!("the command of --before exited with status {status}")))
            }
        }
    }
}

/// Passes on what a program sends until it exits, and returns its status.
pub fn each_answer(program: &UnixStream, mut pass_on: impl FnMut(Answer)) -> Result<u8, Fault> {
    loop {
        match read_frame(program, 2 * PIECE) {
            Ok(answer @ (Answer::Output(..) | Answer::Done)) => pass_on(answer),
            Ok(Answer::Exited(status, _)) => return Ok(status),
            _ => return Err(Fault::interrupted("the workload's sandbox has gone")),
        }
    }
}
