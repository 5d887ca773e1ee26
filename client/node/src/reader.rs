//! Reads from a peer, and spins briefly before it blocks. A process that calls in a loop is back
//! within microseconds, and waking a thread for it would cost more than the enclave's answer.

use std::io::{self, Read};
use std::net::TcpStream;

use donjon_channel::Spinner;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::sockopt::socket_incoming_cpu;
use rustix::thread::sched_getcpu;

pub struct SpinningReader<'a> {
    socket: &'a TcpStream,
    spinner: Spinner,
    /// Loopback delivers a packet on the processor that sent it.
    peers_processor: Option<u32>,
}

impl<'a> SpinningReader<'a> {
    pub fn new(socket: &'a TcpStream) -> Self {
        Self { socket, spinner: Spinner::default(), peers_processor: None }
    }
}

impl Read for SpinningReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let is_here = || self.peers_processor == Some(sched_getcpu() as u32);
        let is_readable = || {
            let socket = PollFd::new(self.socket, PollFlags::IN);
            poll(&mut [socket], Some(&Timespec::default())) == Ok(1)
        };
        self.spinner.wait(None, is_here, || false, is_readable);
        let length = self.socket.read(buffer)?;
        self.peers_processor = socket_incoming_cpu(self.socket).ok();
        Ok(length)
    }
}
