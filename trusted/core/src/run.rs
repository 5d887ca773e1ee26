//! The one run of a nameless enclave.

use std::collections::BTreeMap;
use std::io::{PipeWriter, Write};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, mpsc};

use donjon_protocol::crypto::{Digest, Hasher};
use donjon_protocol::encoding::Bytes;
use donjon_protocol::fault::Fault;
use donjon_protocol::receipt::{Action, Subject, command_line_digest, fetched_digest};
use donjon_protocol::session::{Answer, CHUNK, INPUT_WINDOW, Request, Stream};
use donjon_protocol::workload::{Contents, check_path};
use parking_lot::Mutex;

use crate::deploy::Upload;
use crate::link::TlsLink;
use crate::session::Session;
use crate::{Deployment, Enclave, Image};

type Supply = Option<(String, Bytes)>;

pub struct Run {
    link: Arc<TlsLink>,
    id: u64,
    transcript: Option<Mutex<Transcript>>,
    /// With the modules that have been supplied since the start.
    contents: Mutex<Contents>,
    supplies: Mutex<mpsc::Receiver<Supply>>,
    /// The files to send back at the end.
    fetch: Vec<String>,
    /// Set once the input has ended.
    input_length: OnceLock<u64>,
    /// How much of it the workload has read.
    input_read: AtomicU64,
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
    fetch: Vec<String>,
) -> Result<(), Fault> {
    let (enclave, link) = (session.enclave, session.link.clone());
    let stdin =
        enclave.stdin.lock().take().ok_or(Fault::refused("this enclave has had its run"))?;

    fetch.iter().try_for_each(|name| check_path(name))?;
    let mut upload = Upload::accept(session, id, size)?;
    enclave.image.unpack(0, &mut upload)?;
    let program = Deployment { id: 0, contents: upload.finish()? };
    check_pinned_command(enclave, &program.contents, arguments)?;

    let transcript = receipt.then(|| {
        let settled = vec![
            (Subject::Given, program.contents.given_digest()),
            (Subject::Arguments, command_line_digest(arguments)),
        ];
        let [input, output, errors] = Default::default();
        Mutex::new(Transcript { settled, input, output, errors })
    });
    let (supply, supplies) = mpsc::sync_channel(1);
    let (contents, supplies) = (program.contents.clone().into(), supplies.into());
    let run = enclave.run.get_or_init(|| Run {
        link,
        id,
        transcript,
        contents,
        supplies,
        fetch,
        input_length: OnceLock::new(),
        input_read: AtomicU64::new(0),
    });
    start_clock(enclave)?;
    enclave.image.run(&program, arguments)?;

    // A thread of its own waits on the pipe, so that this one notices a client that has gone.
    let (queue, queued) = mpsc::sync_channel(INPUT_WINDOW);
    crate::spawn("donjon-input", move || run.feed(stdin, queued))?;

    while let Some((request, _)) = session.next_request()? {
        match request.body {
            Request::Input(bytes) => drop(queue.send(Some(bytes.into()))),
            Request::End => drop(queue.send(None)),
            Request::Supply(module) => drop(supply.try_send(module)),
            _ => return Err(Fault::failed("a run takes nothing but its input")),
        }
    }
    Ok(())
}

/// A release's script runs whatever code its command gives it, as `eval` does.
fn check_pinned_command(
    enclave: &Enclave,
    contents: &Contents,
    arguments: &[String],
) -> Result<(), Fault> {
    let given = (!arguments.is_empty()).then(|| command_line_digest(arguments));
    match &enclave.identity.pin {
        Some(pin) if contents.has_release() && pin.arguments != given => {
            Err(Fault::refused("this enclave is pinned to another command"))
        }
        _ => Ok(()),
    }
}

fn start_clock(enclave: &'static Enclave) -> Result<(), Fault> {
    let limits = &enclave.identity.limits;
    let Some(timeout) = limits.timeout else { return Ok(()) };
    crate::spawn("donjon-clock", move || {
        std::thread::sleep(timeout);
        enclave.abort(limits.time_fault())
    })
}

impl Enclave {
    /// The workload has read `length` bytes of its input, where none is the end. Under SGX the host
    /// can fake that, so this aborts a run whose client has not sent just as much.
    pub fn count_input(&self, length: usize) {
        let Some(run) = self.run.get() else { return };
        let before = run.input_read.fetch_add(length as u64, Relaxed);
        if length == 0 && run.input_length.get() != Some(&before) {
            self.abort(Fault::host("the host cut the input short"));
        }
    }

    /// Asks the owner of a run for a module. What comes joins the code that the receipt is for.
    pub(crate) fn need(&self, module: &str) -> Supply {
        let run = self.run.get().filter(|_| self.identity.pin.is_none())?;
        let supplies = run.supplies.lock();
        run.link.stream(run.id, Answer::Need(module.into()));
        let (name, bytes) = supplies.recv().ok()??;
        let mut contents = run.contents.lock();
        // Code that may have run keeps its place in the receipt.
        if contents.code.contains_key(&name) {
            return None;
        }
        contents.code.insert(name.clone(), Digest::of(&bytes));
        Some((name, bytes))
    }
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

    /// Gives the file's hash, unless it cannot be read. An empty piece ends it.
    fn send_file(&self, image: &dyn Image, name: &str) -> Option<Digest> {
        let mut file = image.result(name)?;
        let (mut hasher, mut buffer) = (Hasher::default(), vec![0; CHUNK]);
        loop {
            let length = file.read(&mut buffer).ok()?;
            hasher.update(&buffer[..length]);
            self.link.stream(self.id, Answer::File(name.into(), buffer[..length].to_vec().into()));
            if length == 0 {
                return Some(hasher.finish());
            }
        }
    }

    pub fn finish(&self, enclave: &Enclave, status: u8) {
        let Enclave { image, signer, .. } = enclave;
        let sent = self
            .fetch
            .iter()
            .filter_map(|name| Some((name.clone(), self.send_file(*image, name)?)));
        let sent: BTreeMap<_, _> = sent.collect();
        let receipt = self.transcript.as_ref().map(|transcript| {
            let Transcript { settled, input, output, errors } = &*transcript.lock();
            let streams =
                [(Subject::Input, input), (Subject::Output, output), (Subject::Errors, errors)];
            let streams = streams.map(|(subject, hasher)| (subject, hasher.clone().finish()));
            let mut subjects = [&settled[..], &streams].concat();
            subjects.push((Subject::Code, self.contents.lock().code_digest()));
            subjects.extend(
                (!self.fetch.is_empty()).then(|| (Subject::Fetched, fetched_digest(&sent))),
            );
            signer.receipt(Action::Run(status), subjects)
        });
        self.link.stream(self.id, Answer::Exited(status, receipt));
    }
}
