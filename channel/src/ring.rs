//! Two queues of bytes in shared memory. Each side keeps its own counts, and doubts the peer's.

use std::io;
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::time::Instant;

use parking_lot::Mutex;
use rustix::event::PollFlags;
use rustix::thread::{Timespec, futex};

use crate::memory::{CAPACITY, Lane, Mapping, Side};
use crate::spin::Spinner;

/// A writer publishes this much at a time, so that the reader can work alongside it.
const STRIDE: usize = 32 << 10;
/// The socket wakes readers. A writer that waits for room looks at it this often.
const WRITERS_NAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

/// A caller's memory, which the enclave has yet to accept.
pub struct Offer(Mapping, OwnedFd);

impl Offer {
    pub fn new() -> io::Result<Self> {
        let (memory, file) = Mapping::create()?;
        // So the enclave's first message makes the socket readable, whichever way it comes.
        memory.to_caller.reader.sleeps.0.store(1, SeqCst);
        Ok(Self(memory, file))
    }

    pub fn file(&self) -> BorrowedFd<'_> {
        self.1.as_fd()
    }

    /// Ask once the socket has become readable after the handshake.
    pub fn accepted(self) -> Option<Ring> {
        (self.0.accepted.load(Acquire) == 1).then(|| Ring::new(self.0, false))
    }
}

pub struct Ring {
    memory: Mapping,
    is_enclaves: bool,
    reading: Mutex<Progress>,
    writing: Mutex<Progress>,
    /// The peer keeps the memory after a hang-up, and must neither be heard nor be told more.
    closed: AtomicBool,
}

#[derive(Default)]
struct Progress {
    count: u32,
    /// For a writer, the reader's count when it last looked.
    peers_count: u32,
    spinner: Spinner,
}

impl Ring {
    pub fn accept(file: BorrowedFd) -> io::Result<Self> {
        let memory = Mapping::of(file)?;
        memory.accepted.store(1, SeqCst);
        Ok(Self::new(memory, true))
    }

    fn new(memory: Mapping, is_enclaves: bool) -> Self {
        let (reading, writing, closed) = Default::default();
        Self { memory, is_enclaves, reading, writing, closed }
    }

    fn inward(&self) -> &Lane {
        if self.is_enclaves { &self.memory.to_enclave } else { &self.memory.to_caller }
    }

    fn outward(&self) -> &Lane {
        if self.is_enclaves { &self.memory.to_caller } else { &self.memory.to_enclave }
    }

    pub(crate) fn close(&self) {
        self.closed.store(true, Relaxed);
    }

    pub(crate) fn receive(
        &self,
        socket: &TcpStream,
        buffer: &mut [u8],
        deadline: Option<Instant>,
    ) -> io::Result<usize> {
        let (lane, progress) = (self.inward(), &mut *self.reading.lock());
        let position = progress.count;
        let has_bytes = || lane.writer.count.0.load(SeqCst) != position;
        let (is_here, is_waking) = (|| is_here(&lane.writer), || is_unread(self.outward()));
        if !(has_bytes() || progress.spinner.wait(deadline, is_here, is_waking, has_bytes)) {
            sleep(socket, &lane.reader, deadline, has_bytes)?;
        }
        if self.closed.load(Relaxed) {
            return Ok(0);
        }
        let length = distance(position, lane.writer.count.0.load(Acquire))?.min(buffer.len());
        lane.read(position, &mut buffer[..length]);
        progress.count = position.wrapping_add(length as u32);
        if publish(&lane.reader, progress.count, &lane.writer) {
            let _ = futex::wake(&lane.reader.count.0, futex::Flags::empty(), 1);
        }
        Ok(length)
    }

    pub(crate) fn try_send(&self, socket: &TcpStream, bytes: &[u8]) -> io::Result<usize> {
        if self.closed.load(Relaxed) {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        let (lane, progress) = (self.outward(), &mut *self.writing.lock());
        let mut sent = 0;
        while sent < bytes.len() {
            let wanted = (bytes.len() - sent).min(STRIDE);
            if CAPACITY - distance(progress.peers_count, progress.count)? < wanted {
                progress.peers_count = lane.reader.count.0.load(Acquire);
            }
            let length = wanted.min(CAPACITY - distance(progress.peers_count, progress.count)?);
            if length == 0 {
                break;
            }
            lane.write(progress.count, &bytes[sent..sent + length]);
            (progress.count, sent) = (progress.count.wrapping_add(length as u32), sent + length);
            if publish(&lane.writer, progress.count, &lane.reader) {
                // A socket that is full has rung already.
                crate::send_now(socket, &[0]);
            }
        }
        Ok(sent)
    }

    pub(crate) fn send(&self, socket: &TcpStream, mut bytes: &[u8]) -> io::Result<()> {
        let lane = self.outward();
        loop {
            bytes = &bytes[self.try_send(socket, bytes)?..];
            if bytes.is_empty() {
                return Ok(());
            }
            let mut progress = self.writing.lock();
            let full_at = progress.peers_count;
            let has_room = || lane.reader.count.0.load(SeqCst) != full_at;
            if !progress.spinner.wait(None, || is_here(&lane.reader), || false, has_room) {
                drop(progress);
                lane.writer.sleeps.0.store(1, SeqCst);
                let flags = futex::Flags::empty();
                let _ = futex::wait(&lane.reader.count.0, flags, full_at, Some(&WRITERS_NAP));
                if crate::wait_for(socket, PollFlags::RDHUP, Instant::now()).is_ok() {
                    return Err(io::ErrorKind::BrokenPipe.into());
                }
            }
        }
    }
}

/// Returns when there are bytes, or the peer has gone.
fn sleep(
    socket: &TcpStream,
    reader: &Side,
    deadline: Option<Instant>,
    has_bytes: impl Fn() -> bool,
) -> io::Result<()> {
    while !has_bytes() {
        reader.sleeps.0.store(1, SeqCst);
        if has_bytes() {
            reader.sleeps.0.store(0, Relaxed);
            break;
        }
        match crate::read(socket, &mut [0; 64], deadline) {
            Ok(0) => break,
            // A peer that exits with a ring of the bell unread has still left its last words.
            Err(error) if error.kind() == io::ErrorKind::ConnectionReset => break,
            rung => drop(rung?),
        }
    }
    Ok(())
}

/// Gives whether the peer has to be woken.
fn publish(own: &Side, count: u32, peer: &Side) -> bool {
    if own.processor.0.load(Relaxed) != processor() {
        own.processor.0.store(processor(), Relaxed);
    }
    own.count.0.store(count, SeqCst);
    peer.sleeps.0.load(SeqCst) != 0 && peer.sleeps.0.swap(0, SeqCst) != 0
}

fn is_here(peer: &Side) -> bool {
    peer.processor.0.load(Relaxed) == processor()
}

fn is_unread(lane: &Lane) -> bool {
    lane.reader.count.0.load(Relaxed) != lane.writer.count.0.load(Relaxed)
}

fn processor() -> u32 {
    rustix::thread::sched_getcpu() as u32
}

fn distance(read: u32, written: u32) -> io::Result<usize> {
    match written.wrapping_sub(read) as usize {
        length @ ..=CAPACITY => Ok(length),
        _ => Err(io::Error::new(io::ErrorKind::InvalidData, "the shared memory was overwritten")),
    }
}
