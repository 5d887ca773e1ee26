//! The workload's standard streams, which are pipes with both ends inside the enclave.
//!
//! Under SGX a pipe's bytes pass through the host. It cannot read or change them, but it can hold
//! back the last of them or fake the end.

use std::io::{self, PipeReader, PipeWriter, Read, Write};

use donjon_protocol::crypto::Nonce;
use donjon_protocol::session::Stream;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec};

use crate::Enclave;

const BUFFER: usize = 64 << 10;
/// Enough reads to empty a pipe, yet few enough that an endless writer cannot hold the lock.
const READS_PER_TURN: usize = 16;

impl Enclave {
    /// Passes on the workload's output: to the client of a run, at its pace, or to the log.
    pub fn print(&self, stream: Stream, bytes: &[u8]) {
        match self.run.get() {
            Some(run) => run.print(stream, bytes),
            None => {
                // A workload that prints faster than the host stores waits, and loses nothing.
                if self.logs.write(bytes)
                    && self.unsealed_records.lock().is_none()
                    && let Some(store) = self.store.get()
                {
                    let _ = self.flush_log(store);
                }
                let _ = self.unsealed.try_send(());
            }
        }
    }

    /// Tells the owner what the workload was refused: in the log, or among a run's errors.
    pub(crate) fn report_refusal(&self, line: &str) {
        // Through the pipe, since a run's client may be slow. A flood of output can crowd it out.
        let mut errors = [PollFd::new(&self.stdio.writers[1], PollFlags::OUT)];
        if self.identity.name.is_some() {
            self.remark(line);
        } else if rustix::event::poll(&mut errors, Some(&Timespec::default())) == Ok(1) {
            let _ = (&self.stdio.writers[1]).write(format!("donjon: {line}\n").as_bytes());
        }
    }

    pub(crate) fn drain_output(&self) {
        self.stdio.drain(|stream, bytes| self.print(stream, bytes));
    }
}

pub struct Stdio {
    outputs: [(Stream, PipeReader); 2],
    /// Held while output is passed on, to keep it in order.
    buffer: Mutex<Vec<u8>>,
    /// Spare ends. They also keep `poll` from spinning when a workload closes its streams.
    writers: [PipeWriter; 2],
}

impl Stdio {
    /// Replaces descriptors 0, 1 and 2, which led to the host. Also gives the way into 0.
    pub fn capture() -> io::Result<(Self, PipeWriter)> {
        let (input, output, errors) = (io::pipe()?, io::pipe()?, io::pipe()?);
        rustix::io::ioctl_fionbio(&output.0, true)?;
        rustix::io::ioctl_fionbio(&errors.0, true)?;
        rustix::stdio::dup2_stdin(&input.0)?;
        rustix::stdio::dup2_stdout(&output.1)?;
        rustix::stdio::dup2_stderr(&errors.1)?;
        let stdio = Self {
            outputs: [(Stream::Output, output.0), (Stream::Errors, errors.0)],
            buffer: vec![0; BUFFER].into(),
            writers: [output.1, errors.1],
        };
        Ok((stdio, input.1))
    }

    pub fn wait_for_output(&self) {
        let mut pipes = self.outputs.each_ref().map(|(_, pipe)| PollFd::new(pipe, PollFlags::IN));
        // After an interruption the caller finds nothing, and comes round again.
        let _ = rustix::event::poll(&mut pipes, None);
    }

    /// Passes on the rest, once the workload has ended. Gives false if some did not arrive.
    pub fn drain_to_end(&self, mut sink: impl FnMut(Stream, &[u8])) -> bool {
        self.drain(&mut sink);
        let (mut buffer, marker) = (self.buffer.lock(), Nonce::random().0);
        self.outputs.iter().zip(&self.writers).all(|((stream, pipe), mut writer)| {
            let (mut rest, written) = (Vec::new(), writer.write_all(&marker));
            while written.is_ok() && is_readable_soon(pipe) {
                match (&*pipe).read(&mut buffer) {
                    Ok(length @ 1..) => rest.extend(&buffer[..length]),
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
                    _ => break,
                }
                if let Some(end) = rest.windows(marker.len()).position(|bytes| bytes == marker) {
                    rest[..end].chunks(BUFFER).for_each(|bytes| sink(*stream, bytes));
                    return true;
                }
            }
            false
        })
    }

    /// Passes on all that had been written when it was called.
    pub fn drain(&self, mut sink: impl FnMut(Stream, &[u8])) {
        let mut buffer = self.buffer.lock();
        for (stream, pipe) in &self.outputs {
            for _ in 0..READS_PER_TURN {
                let Ok(length @ 1..) = (&*pipe).read(&mut buffer) else { break };
                sink(*stream, &buffer[..length]);
            }
        }
    }
}

fn is_readable_soon(pipe: &PipeReader) -> bool {
    let patience = Timespec { tv_sec: 10, tv_nsec: 0 };
    let poll = || rustix::event::poll(&mut [PollFd::new(pipe, PollFlags::IN)], Some(&patience));
    rustix::io::retry_on_intr(poll) == Ok(1)
}
