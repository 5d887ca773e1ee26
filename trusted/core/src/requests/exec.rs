//! Connects the owner to a program in the workload's sandbox, for `exec` and `cp`.

use std::io::Write;
use std::net::Shutdown;

use donjon_protocol::encoding::frame;
use donjon_protocol::exec::Exec;
use donjon_protocol::fault::Fault;
use donjon_protocol::session::{Answer, Request};

use crate::assembly::Core;
use crate::programs::each_answer;
use crate::request_reader::RequestReader;

/// Returns when the owner hangs up, which ends the program if it is still running.
pub fn serve(core: &Core, client: &mut RequestReader, id: u64, exec: Exec) -> Result<(), Fault> {
    let (sandbox, link) = (core.programs.require_sandbox("exec and cp")?, client.link().clone());
    core.state.store()?;
    let pause = core.supervision.await_sandbox()?;
    let program = core.programs.start(exec)?;
    let output = program.try_clone().map_err(Fault::host)?;
    crate::spawn("donjon-exec", move || {
        let ended = each_answer(&output, |answer| _ = link.stream(id, answer));
        drop(pause);
        // What the program has written is sealed before the owner hears that it is done.
        let sealed = ended.and_then(|status| sandbox.sync().map(|()| status));
        link.send(id, sealed.map_or_else(Answer::Fault, |status| Answer::Exited(status, None)));
    })?;
    while let Ok(Some((request, _))) = client.next_request()
        && matches!(request.body, Request::Input(_) | Request::Resize(_) | Request::End)
    {
        // If the program has ended, the owner is about to hear of it.
        let _ = (&program).write_all(&frame(&request.body));
    }
    let _ = program.shutdown(Shutdown::Write);
    client.link().close();
    Ok(())
}
