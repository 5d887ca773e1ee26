//! The workload's standard streams, which are pipes that end inside the enclave.

use std::io::{self, PipeReader, PipeWriter, Read};

use donjon_protocol::session::Stream;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags};

const BUFFER: usize = 64 << 10;
/// Enough reads to empty a pipe, yet few enough that an endless writer cannot hold the lock.
const READS_PER_TURN: usize = 16;

pub struct Stdio {
    outputs: [(Stream, PipeReader); 2],
    /// Held while output is passed on, to keep it in order.
    buffer: Mutex<Vec<u8>>,
    /// Spare ends, so that a workload that closes its streams does not make `poll` spin.
    _writers: [PipeWriter; 2],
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
            _writers: [output.1, errors.1],
        };
        Ok((stdio, input.1))
    }

    pub fn wait_for_output(&self) {
        let mut pipes = self.outputs.each_ref().map(|(_, pipe)| PollFd::new(pipe, PollFlags::IN));
        // After an interruption the caller finds nothing, and comes round again.
        let _ = rustix::event::poll(&mut pipes, None);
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
