//! Runs a program in a nameless enclave, with its standard streams passed through.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::sync::mpsc;

use donjon_protocol::crypto::Digest;
use donjon_protocol::receipt::Receipt;
use donjon_protocol::session::{Answer, INPUT_WINDOW, Request, Stream};
use donjon_session::Wire;
use donjon_session::{Error, Result, Session};

use crate::upload::upload;
use crate::workload::Workload;

pub struct RunOutcome {
    pub status: u8,
    pub receipt: Option<Receipt>,
    /// The files named in the workload's `fetch` that existed when the run ended.
    pub files: BTreeMap<String, Vec<u8>>,
}

/// `input` is read on a thread of its own, which may outlive the run.
pub fn run(
    session: &mut Session,
    program: &Workload,
    arguments: Vec<String>,
    receipt: bool,
    progress: impl FnMut(u64),
    input: impl Read + Send + 'static,
    mut print: impl FnMut(Stream, &[u8]) -> io::Result<()>,
) -> Result<RunOutcome> {
    let fetch = program.fetch.iter().cloned().collect();
    upload(
        session,
        Request::Run { size: program.size(), arguments, receipt, fetch },
        program,
        progress,
    )?;
    let ((wire, id), (taken, credit)) = (session.wire(), mpsc::channel());
    (0..INPUT_WINDOW).for_each(|_| _ = taken.send(()));
    let input_wire = session.wire().0;
    std::thread::spawn(move || feed(&input_wire, id, input, &credit));
    let (mut supplied, mut files, mut arriving) = (BTreeMap::new(), BTreeMap::new(), Vec::new());
    let memory = session.attested().identity.limits.memory;
    loop {
        match session.receive()? {
            Answer::Done => _ = taken.send(()),
            Answer::Output(stream, bytes) => match print(stream, &bytes) {
                Ok(()) => {}
                // The status of a program that SIGPIPE has ended.
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                    return Ok(RunOutcome { status: 141, receipt: None, files });
                }
                Err(error) => {
                    return Err(Error::Input(format!("cannot write the output: {error}")));
                }
            },
            Answer::Need(name) => {
                let module = program.search.as_ref().map_or(Ok(None), |it| it.supply(&name))?;
                if let Some((name, bytes)) = &module {
                    supplied.entry(name.clone()).or_insert_with(|| Digest::of(bytes));
                }
                // If the enclave has gone, the next answer says why.
                let _ = wire.send(id, Request::Supply(module.map(|(name, it)| (name, it.into()))));
            }
            Answer::File(name, piece)
                if program.fetch.contains(&name) && arriving.len() as u64 <= memory =>
            {
                arriving.extend(piece.iter());
                if piece.is_empty() {
                    files.insert(name, std::mem::take(&mut arriving));
                }
            }
            Answer::Exited(status, mut receipt) => {
                if let (Some(receipt), Some(_)) = (&mut receipt, &program.search) {
                    receipt.modules = supplied;
                    receipt.modules.extend(program.contents()?.code);
                }
                return Ok(RunOutcome { status, receipt, files });
            }
            _ => return Err(Error::unexpected()),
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
