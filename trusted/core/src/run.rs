//! The one run of a nameless enclave.

use std::io::{PipeWriter, Write};
use std::sync::{Arc, OnceLock, mpsc};

use donjon_protocol::crypto::{Digest, Hasher};
use donjon_protocol::fault::Fault;
use donjon_protocol::receipt::{Action, Subject, command_line_digest};
use donjon_protocol::session::{Answer, INPUT_WINDOW, Request, Stream};
use parking_lot::Mutex;

use crate::deploy::Upload;
use crate::link::Link;
use crate::session::Session;
use crate::signer::Signer;
use crate::{Deployment, Enclave};

pub struct Run {
    link: Arc<Link>,
    id: u64,
    transcript: Option<Mutex<Transcript>>,
    /// Set once the input has ended.
    pub input_length: OnceLock<u64>,
}

struct Transcript {
    settled: Vec<(Subject, Digest)>,
    input: Hasher,
    output: Hasher,
    errors: Hasher,
}

/// Receives the program, starts it, and feeds it input until the session ends.
pub fn serve(
    session: &mut Session,
    id: u64,
    size: u64,
    arguments: &[String],
    receipt: bool,
) -> Result<(), Fault> {
    let (enclave, link) = (session.enclave, session.link.clone());
    let stdin =
        enclave.stdin.lock().take().ok_or(Fault::refused("this enclave has had its run"))?;

    let mut upload = Upload::accept(session, id, size)?;
    enclave.image.unpack(0, &mut upload)?;
    let program = Deployment { id: 0, contents: upload.finish()? };

    let transcript = receipt.then(|| {
        let settled = vec![
            (Subject::Code, program.contents.code_digest()),
            (Subject::Given, program.contents.given_digest()),
            (Subject::Arguments, command_line_digest(arguments)),
        ];
        let [input, output, errors] = Default::default();
        Mutex::new(Transcript { settled, input, output, errors })
    });
    let run =
        enclave.run.get_or_init(|| Run { link, id, transcript, input_length: OnceLock::new() });
    start_clock(enclave)?;
    enclave.image.run(&program, arguments)?;

    // A thread of its own waits on the pipe, so that this one notices a client that has gone.
    let (queue, queued) = mpsc::sync_channel(INPUT_WINDOW);
    crate::spawn("donjon-input", move || run.feed(stdin, queued))?;

    while let Some((request, _)) = session.next_request()? {
        match request.body {
            Request::Input(bytes) => drop(queue.send(Some(bytes.into()))),
            Request::End => drop(queue.send(None)),
            _ => return Err(Fault::failed("a run takes nothing but its input")),
        }
    }
    Ok(())
}

fn start_clock(enclave: &'static Enclave) -> Result<(), Fault> {
    let limits = &enclave.identity.limits;
    let Some(timeout) = limits.timeout else { return Ok(()) };
    crate::spawn("donjon-clock", move || {
        std::thread::sleep(timeout);
        enclave.abort(limits.time_fault())
    })
}

impl Run {
    fn feed(&self, mut stdin: PipeWriter, queued: mpsc::Receiver<Option<Vec<u8>>>) {
        let mut length = 0;
        for bytes in queued {
            let Some(bytes) = bytes else {
                self.input_length.get_or_init(|| length);
                return;
            };
            length += bytes.len() as u64;
            if let Some(transcript) = &self.transcript {
                transcript.lock().input.update(&bytes);
            }
            if stdin.write_all(&bytes).is_err() {
                return;
            }
            self.link.send(self.id, Answer::Done);
        }
        // A connection that was cut is not the end of the input.
        std::mem::forget(stdin);
    }

    pub fn print(&self, stream: Stream, bytes: &[u8]) {
        if let Some(transcript) = &self.transcript {
            match stream {
                Stream::Output => transcript.lock().output.update(bytes),
                Stream::Errors => transcript.lock().errors.update(bytes),
            }
        }
        self.link.stream(self.id, Answer::Output(stream, bytes.to_vec().into()));
    }

    pub fn finish(&self, signer: &Signer, status: u8) {
        let receipt = self.transcript.as_ref().map(|transcript| {
            let Transcript { settled, input, output, errors } = &*transcript.lock();
            let streams =
                [(Subject::Input, input), (Subject::Output, output), (Subject::Errors, errors)];
            let streams = streams.map(|(subject, hasher)| (subject, hasher.clone().finish()));
            signer.receipt(Action::Run(status), [&settled[..], &streams].concat())
        });
        self.link.stream(self.id, Answer::Exited(status, receipt));
    }
}
