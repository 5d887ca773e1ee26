//! Runs a program in a nameless enclave, with its standard streams passed through.

use std::io::{self, Read};
use std::sync::mpsc;

use donjon_protocol::receipt::Receipt;
use donjon_protocol::session::{Answer, INPUT_WINDOW, Request, Stream};

use crate::connection::Wire;
use crate::workload::Workload;
use crate::{Error, Result, Session};

pub struct Outcome {
    pub status: u8,
    pub receipt: Option<Receipt>,
}

impl Session {
    /// `input` is read on a thread of its own, which may outlive the run.
    pub fn run(
        &mut self,
        program: &Workload,
        arguments: Vec<String>,
        receipt: bool,
        progress: impl FnMut(u64),
        input: impl Read + Send + 'static,
        mut print: impl FnMut(Stream, &[u8]) -> io::Result<()>,
    ) -> Result<Outcome> {
        self.upload(
            Request::Run { size: program.size(), arguments, receipt, fetch: Vec::new() },
            program,
            progress,
        )?;
        let ((wire, id), (taken, credit)) = (self.wire(), mpsc::channel());
        (0..INPUT_WINDOW).for_each(|_| _ = taken.send(()));
        std::thread::spawn(move || feed(&wire, id, input, &credit));
        loop {
            match self.receive()? {
                Answer::Done => _ = taken.send(()),
                Answer::Output(stream, bytes) => match print(stream, &bytes) {
                    Ok(()) => {}
                    // As a program would that SIGPIPE has ended.
                    Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                        return Ok(Outcome { status: 141, receipt: None });
                    }
                    Err(error) => {
                        return Err(Error::Input(format!("cannot write the output: {error}")));
                    }
                },
                Answer::Exited(status, receipt) => return Ok(Outcome { status, receipt }),
                _ => return Err(Error::unexpected()),
            }
        }
    }
}

fn feed(wire: &Wire, id: u64, mut input: impl Read, credit: &mpsc::Receiver<()>) -> io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    while credit.recv().is_ok()
        && let Ok(length @ 1..) = input.read(&mut buffer)
    {
        wire.send(id, Request::Input(buffer[..length].to_vec().into()))?;
    }
    wire.send(id, Request::End)
}
