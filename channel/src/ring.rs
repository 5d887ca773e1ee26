//! Two queues of bytes in shared memory. Each side keeps its own counts, and checks the peer's.

use std::io;
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::time::Instant;

use parking_lot::Mutex;
use rustix::event::PollFlags;
use rustix::thread::{Timespec, futex};

use crate::memory::{ByteQueue, CAPACITY, QueueEnd, RingMapping};
use crate::spin::Spinner;

/// A writer publishes this much at a time, so that the reader can work alongside it.
const STRIDE: usize = 32 << 10;
/// A writer that waits for room sleeps on a futex. It checks this often whether the peer has gone.
const HANG_UP_CHECK: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

/// A caller's memory, which the enclave has yet to accept.
pub struct Offer(RingMapping, OwnedFd);

impl Offer {
    pub fn new() -> io::Result<Self> {
        let (memory, file) = RingMapping::create()?;
        // The caller counts as asleep, so the enclave's first message makes the socket readable
        // whether it travels over the socket or through the ring.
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
    memory: RingMapping,
    is_enclaves: bool,
    reading: Mutex<LocalEnd>,
    writing: Mutex<LocalEnd>,
    /// The peer keeps the memory after a hang-up, so nothing more may be read or written.
    closed: AtomicBool,
}

/// What this side knows of its end of a queue. The peer cannot change it.
#[derive(Default)]
struct LocalEnd {
    count: u32,
    /// For a writer, the reader's count when it last looked.
    peers_count: u32,
    spinner: Spinner,
}

impl Ring {
    pub fn accept(file: BorrowedFd) -> io::Result<Self> {
        let memory = RingMapping::of(file)?;
        memory.accepted.store(1, SeqCst);
        Ok(Self::new(memory, true))
    }

    fn new(memory: RingMapping, is_enclaves: bool) -> Self {
        let (reading, writing, closed) = Default::default();
        Self { memory, is_enclaves, reading, writing, closed }
    }

    fn inward(&self) -> &ByteQueue {
        if self.is_enclaves { &self.memory.to_enclave } else { &self.memory.to_caller }
    }

    fn outward(&self) -> &ByteQueue {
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
        let (queue, local) = (self.inward(), &mut *self.reading.lock());
        let position = local.count;
        let has_bytes = || queue.writer.count.0.load(SeqCst) != position;
        let shares_processor = || shares_processor(&queue.writer);
        // A caller waits for an answer. An enclave knows only that a caller is still waking.
        let are_due = || !self.is_enclaves || is_unread(self.outward());
        if !(has_bytes() || local.spinner.wait(deadline, shares_processor, are_due, has_bytes)) {
            sleep(socket, &queue.reader, deadline, has_bytes)?;
        }
        if self.closed.load(Relaxed) {
            return Ok(0);
        }
        let length = distance(position, queue.writer.count.0.load(Acquire))?.min(buffer.len());
        queue.read(position, &mut buffer[..length]);
        local.count = position.wrapping_add(length as u32);
        if publish(&queue.reader, local.count, &queue.writer) {
            let _ = futex::wake(&queue.reader.count.0, futex::Flags::empty(), 1);
        }
        Ok(length)
    }

    pub(crate) fn try_send(&self, socket: &TcpStream, bytes: &[u8]) -> io::Result<usize> {
        if self.closed.load(Relaxed) {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        let (queue, local) = (self.outward(), &mut *self.writing.lock());
        let mut sent = 0;
        while sent < bytes.len() {
            let wanted = (bytes.len() - sent).min(STRIDE);
            if CAPACITY - distance(local.peers_count, local.count)? < wanted {
                local.peers_count = queue.reader.count.0.load(Acquire);
            }
            let length = wanted.min(CAPACITY - distance(local.peers_count, local.count)?);
            if length == 0 {
                break;
            }
            queue.write(local.count, &bytes[sent..sent + length]);
            (local.count, sent) = (local.count.wrapping_add(length as u32), sent + length);
            if publish(&queue.writer, local.count, &queue.reader) {
                // If the socket is full, a byte that wakes the peer is already in it.
                crate::send_now(socket, &[0]);
            }
        }
        Ok(sent)
    }

    pub(crate) fn send(&self, socket: &TcpStream, mut bytes: &[u8]) -> io::Result<()> {
        let queue = self.outward();
        loop {
            bytes = &bytes[self.try_send(socket, bytes)?..];
            if bytes.is_empty() {
                return Ok(());
            }
            let mut local = self.writing.lock();
            let full_at = local.peers_count;
            let has_room = || queue.reader.count.0.load(SeqCst) != full_at;
            if !local.spinner.wait(None, || shares_processor(&queue.reader), || false, has_room) {
                drop(local);
                queue.writer.sleeps.0.store(1, SeqCst);
                let flags = futex::Flags::empty();
                let _ = futex::wait(&queue.reader.count.0, flags, full_at, Some(&HANG_UP_CHECK));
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
    reader: &QueueEnd,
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
            // A peer that exits with a wake-up byte unread resets the socket. Its last bytes are
            // still in the ring.
            Err(error) if error.kind() == io::ErrorKind::ConnectionReset => break,
            woken => drop(woken?),
        }
    }
    Ok(())
}

/// Gives whether the peer has to be woken.
fn publish(own: &QueueEnd, count: u32, peer: &QueueEnd) -> bool {
    if own.processor.0.load(Relaxed) != processor() {
        own.processor.0.store(processor(), Relaxed);
    }
    own.count.0.store(count, SeqCst);
    peer.sleeps.0.load(SeqCst) != 0 && peer.sleeps.0.swap(0, SeqCst) != 0
}

fn shares_processor(peer: &QueueEnd) -> bool {
    peer.processor.0.load(Relaxed) == processor()
}

fn is_unread(queue: &ByteQueue) -> bool {
    queue.reader.count.0.load(Relaxed) != queue.writer.count.0.load(Relaxed)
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
