//! Runs the owner's programs in the workload's sandbox: `exec`, `cp` and `deploy --before`.
//!
//! The sandbox's first process speaks the session's own messages. Only those that belong to a
//! program's streams are passed on.

use std::io::Write;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use donjon_protocol::encoding::{frame, read_frame};
use donjon_protocol::exec::{Exec, PIECE};
use donjon_protocol::fault::Fault;
use donjon_protocol::session::{Answer, Request};

use crate::Enclave;
use crate::progress::CoreState;
use crate::session::Session;

/// Returns when the owner hangs up, which ends the program if it is still running.
pub fn serve(session: &mut Session, id: u64, exec: Exec) -> Result<(), Fault> {
    let (enclave, link) = (session.enclave, session.link.clone());
    let sandbox = enclave.image.sandbox().ok_or_else(|| enclave.lacks_processes("exec and cp"))?;
    enclave.store()?;
    let pause = enclave.await_sandbox()?;
    let program = enclave.start_program(exec)?;
    let output = program.try_clone().map_err(Fault::host)?;
    crate::spawn("donjon-exec", move || {
        let ended = each_answer(&output, |answer| _ = link.stream(id, answer));
        drop(pause);
        // What it has written is sealed before the owner hears that it is done.
        let sealed = ended.and_then(|status| sandbox.sync().map(|()| status));
        link.send(id, sealed.map_or_else(Answer::Fault, |status| Answer::Exited(status, None)));
    })?;
    while let Ok(Some((request, _))) = session.next_request()
        && matches!(request.body, Request::Input(_) | Request::Resize(_) | Request::End)
    {
        // If the program has ended, the owner is about to hear of it.
        let _ = (&program).write_all(&frame(&request.body));
    }
    let _ = program.shutdown(Shutdown::Write);
    session.link.close();
    Ok(())
}

/// Gives the program's status.
fn each_answer(program: &UnixStream, mut pass_on: impl FnMut(Answer)) -> Result<u8, Fault> {
    loop {
        match read_frame(program, 2 * PIECE) {
            Ok(answer @ (Answer::Output(..) | Answer::Done)) => pass_on(answer),
            Ok(Answer::Exited(status, _)) => return Ok(status),
            _ => return Err(Fault::interrupted("the workload's sandbox has gone")),
        }
    }
}

impl Enclave {
    fn start_program(&self, exec: Exec) -> Result<UnixStream, Fault> {
        let sandbox = self.image.sandbox().ok_or_else(|| self.lacks_processes("programs"))?;
        sandbox.exec(exec, self.variables.lock().clone())
    }

    /// Its output goes to the log.
    pub(crate) fn run_before(&self, command: &str) -> Result<(), Fault> {
        let words = ["sh", "-c", command].map(String::from);
        // A restart kills what is running at that moment, and no later program.
        let require_boot = || match self.state() {
            CoreState::Booting => Ok(()),
            _ => Err(Fault::interrupted("the deploy was cut short")),
        };
        require_boot()?;
        let program = self.start_program(Exec::Program(words.into(), None))?;
        require_boot()?;
        let _ = (&program).write_all(&frame(&Request::End));
        let print = |answer| {
            if let Answer::Output(stream, bytes) = answer {
                self.print(stream, &bytes);
            }
        };
        match each_answer(&program, print)? {
            0 => Ok(()),
            status => {
                Err(Fault::failed(format!("the command of --before exited with status {status}")))
            }
        }
    }

    pub(crate) fn lacks_processes(&self, what: &str) -> Fault {
        let identity = &self.identity;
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
    }
}
