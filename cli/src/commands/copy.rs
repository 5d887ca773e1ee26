//! `donjon cp`: files and folders into an enclave, and out of it.

use std::cell::Cell;
use std::ffi::OsStr;
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

use anyhow::{Context as _, Result, anyhow, bail};
use donjon_admin::Opening;
use donjon_owner::UsageError;
use donjon_protocol::exec::{Exec, PIECE};
use donjon_protocol::identity::Name;
use donjon_protocol::session::Stream;
use donjon_session::exec::RemoteProgram;

use crate::context::Context;
use crate::terminal::{self, notice};

/// How much of an error from the enclave's end of a copy is kept.
const MAX_ERRORS: usize = 64 << 10;

pub fn copy(context: &Context, source: &Path, target: &Path) -> Result<()> {
    if [source, target].contains(&Path::new("-")) {
        bail!(UsageError(
            "for a stream, use `donjon exec NAME -- cat`; a file of that name is ./-".into()
        ));
    }
    match (in_enclave(source), in_enclave(target)) {
        (Some((name, source)), None) => copy_out(context, &name, source, target),
        (None, Some((name, target))) => copy_in(context, &name, source, target),
        (Some(_), Some(_)) => bail!(UsageError(
            "both are in an enclave; copy by way of this machine, where a name with a colon is ./FILE"
                .into()
        )),
        (None, None) => bail!(UsageError(
            "write one of the two as NAME:PATH"
                .into()
        )),
    }
}

fn in_enclave(word: &Path) -> Option<(Name, &str)> {
    let (name, path) = word.to_str()?.split_once(':')?;
    Some((name.parse().ok()?, if path.is_empty() { "." } else { path }))
}

/// The name that a copy gets in a folder. As with `cp`, `FOLDER/.` stands for what is in it.
fn name_of(source: &Path) -> &OsStr {
    let is_contents = source.as_os_str().as_encoded_bytes().ends_with(b"/.");
    source.file_name().filter(|_| !is_contents).unwrap_or(".".as_ref())
}

fn copy_out(context: &Context, name: &Name, source: &str, target: &Path) -> Result<()> {
    let (program, _input) = context.open(name)?.1.exec(Exec::CopyOut(source.into()))?;
    let (mut output, total, mut bar) =
        (RemoteOutput::of(program), Cell::new(0), terminal::progress("copying"));
    let counted = Counted { inner: &mut output, done: 0, tell: |done| bar(done, total.get()) };
    let received = donjon_transfer::receive(counted, target, name_of(Path::new(source)), |size| {
        total.set(size)
    });
    // If the stream has ended early, the enclave's own error is the better one to show.
    if received.is_ok() || output.has_ended {
        output.finish()?;
    }
    Ok(received?)
}

fn copy_in(context: &Context, name: &Name, source: &Path, target: &str) -> Result<()> {
    let (total, own_name) = (donjon_transfer::size(source)?, name_of(source).to_str());
    let own_name = own_name.context("the name is not UTF-8; copy the folder that holds it")?;
    let (mut enclave, session) = context.open(name)?;
    let (program, mut input) = session.exec(Exec::CopyIn(target.into(), own_name.into()))?;
    let (sent, finished) = std::thread::scope(|scope| {
        let sender = scope.spawn(move || {
            let mut bar = terminal::progress("copying");
            let counted = Counted { inner: &mut input, done: 0, tell: |done| bar(done, total) };
            let skipped =
                |path: &Path| notice(format!("{} is no file, and is left out", path.display()));
            donjon_transfer::send(source, BufWriter::with_capacity(PIECE, counted), skipped)
                .and(input.end())
        });
        let finished = RemoteOutput::of(program).finish();
        (sender.join().expect("it does not panic"), finished)
    });
    match sent {
        // If the enclave has stopped reading, its own error is the better one to show.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => bail!(error),
        _ => finished?,
    }
    Ok(enclave.open(Opening::Never).map(drop)?)
}

/// The output of the enclave's end of a copy.
struct RemoteOutput {
    program: RemoteProgram,
    piece: io::Cursor<Vec<u8>>,
    errors: Vec<u8>,
    has_ended: bool,
    failure: Option<donjon_session::Error>,
}

impl RemoteOutput {
    fn of(program: RemoteProgram) -> Self {
        Self {
            program,
            piece: io::Cursor::default(),
            errors: Vec::new(),
            has_ended: false,
            failure: None,
        }
    }

    fn finish(mut self) -> Result<()> {
        io::copy(&mut self, &mut io::sink())?;
        self.failure.map_or(Ok(()), Err)?;
        let errors = String::from_utf8_lossy(&self.errors).replace("donjon: ", "");
        match self.program.status() {
            Some(0) => errors.lines().for_each(notice),
            _ if errors.is_empty() => bail!("the copy was cut off, since the workload has ended"),
            _ => return Err(anyhow!("in the enclave, {}", errors.trim())),
        }
        Ok(())
    }
}

impl Read for RemoteOutput {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while !self.has_ended && self.piece.position() == self.piece.get_ref().len() as u64 {
            match self.program.next_output() {
                Ok(Some((Stream::Output, bytes))) => self.piece = io::Cursor::new(bytes),
                Ok(Some(_)) if self.errors.len() > MAX_ERRORS => {}
                Ok(Some((Stream::Errors, bytes))) => self.errors.extend(bytes),
                ended => (self.has_ended, self.failure) = (true, ended.err()),
            }
        }
        self.piece.read(buffer)
    }
}

struct Counted<T, F> {
    inner: T,
    done: u64,
    tell: F,
}

impl<T, F: FnMut(u64)> Counted<T, F> {
    fn count(&mut self, length: usize) -> usize {
        self.done += length as u64;
        (self.tell)(self.done);
        length
    }
}

impl<T: Read, F: FnMut(u64)> Read for Counted<T, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.inner.read(buffer).map(|length| self.count(length))
    }
}

impl<T: Write, F: FnMut(u64)> Write for Counted<T, F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.inner.write(bytes).map(|length| self.count(length))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}
