//! The changes that are made and not yet sealed, and who waits for them.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use donjon_protocol::fault::Fault;
use donjon_tree::{Change, PAGE};
use parking_lot::{Condvar, Mutex, MutexGuard};

/// A record ends with the change that takes it past this size. No change is much over 1M.
pub const RECORD: usize = 768 << 10;
/// How long a change that nobody waits for is held back, so that others can share its record.
const DELAY: Duration = Duration::from_millis(50);
/// How often a failed disk is tried when nobody asks.
const RETRY: Duration = Duration::from_secs(1);

type Waiter = Box<dyn FnOnce(Result<(), Fault>) + Send>;

pub struct Backlog {
    queue: Mutex<Queue>,
    is_sealed: AtomicBool,
    /// The memory past which writers wait.
    limit: usize,
    /// Wakes the sealer.
    work: Condvar,
    /// Wakes a writer.
    room: Condvar,
    /// Called with the first change after all were sealed.
    changed: Box<dyn Fn() + Send + Sync>,
}

/// Changes are numbered from 0, in their order.
#[derive(Default)]
struct Queue {
    changes: VecDeque<Change>,
    size: usize,
    made: u64,
    sealed: u64,
    /// When the sealer is to start, if there is anything to seal.
    due: Option<Instant>,
    /// Each waits until so many changes are sealed.
    waiters: VecDeque<(u64, Waiter)>,
    /// Whether the last try to seal has failed.
    is_failing: bool,
    /// During a rewrite, the memory that the changes since its snapshot hold until it ends.
    held: Option<usize>,
}

impl Backlog {
    pub fn new(capacity: u64, changed: impl Fn() + Send + Sync + 'static) -> Self {
        let limit = (capacity / 16).clamp(2 << 20, 16 << 20) as usize;
        let (queue, work, room) = Default::default();
        Self { queue, is_sealed: true.into(), limit, work, room, changed: Box::new(changed) }
    }

    /// Comes before a change. Writers go at the pace of the host's disk, and fail when it does.
    pub fn admit(&self) -> Result<(), Fault> {
        // The host may have made room since it failed.
        if self.wait_for_room() { Ok(()) } else { self.sync() }
    }

    /// Gives false, at once, if the disk is failing.
    pub fn wait_for_room(&self) -> bool {
        let mut queue = self.queue.lock();
        let is_full =
            |it: &mut Queue| it.size + it.held.unwrap_or(0) > self.limit && !it.is_failing;
        self.room.wait_while(&mut queue, is_full);
        !queue.is_failing
    }

    pub fn push(&self, change: Change) {
        let queue = &mut *self.queue.lock();
        if let Some(held) = &mut queue.held {
            // The snapshot keeps the old version of each page that is written to.
            *held += 2 * change.size() + PAGE as usize;
        }
        queue.size += change.size();
        queue.made += 1;
        queue.changes.push_back(change);
        if self.is_sealed.swap(false, Release) {
            (self.changed)();
        }
        match queue.due {
            _ if queue.size >= RECORD && !queue.is_failing => self.schedule(queue, Duration::ZERO),
            None => self.schedule(queue, DELAY),
            Some(_) => {}
        }
    }

    fn schedule(&self, queue: &mut Queue, delay: Duration) {
        queue.due = Some(Instant::now() + delay);
        self.work.notify_one();
    }

    /// Calls `waiter` once every change so far is sealed, or cannot be.
    pub fn when_sealed(&self, waiter: impl FnOnce(Result<(), Fault>) + Send + 'static) {
        let mut queue = self.queue.lock();
        let made = queue.made;
        if queue.sealed == made {
            drop(queue);
            return waiter(Ok(()));
        }
        queue.waiters.push_back((made, Box::new(waiter)));
        self.schedule(&mut queue, Duration::ZERO);
    }

    pub fn is_sealed(&self) -> bool {
        self.is_sealed.load(Acquire)
    }

    pub fn sync(&self) -> Result<(), Fault> {
        if self.is_sealed() {
            return Ok(());
        }
        let (sender, outcome) = mpsc::sync_channel(1);
        self.when_sealed(move |result| drop(sender.send(result)));
        outcome.recv().map_err(Fault::interrupted)?
    }
}

/// The sealer's side.
impl Backlog {
    pub fn wait_until_due(&self) {
        let mut queue = self.queue.lock();
        loop {
            match queue.due {
                Some(due) if due <= Instant::now() => return,
                Some(due) => drop(self.work.wait_until(&mut queue, due)),
                None => self.work.wait(&mut queue),
            }
        }
    }

    pub fn is_due(&self) -> bool {
        let queue = self.queue.lock();
        !queue.is_failing && queue.due.is_some_and(|due| due <= Instant::now())
    }

    /// The number of the oldest change, and a record that starts with it. The sealer answers with
    /// [`Backlog::confirm`] or [`Backlog::put_back`].
    pub fn take_record(&self) -> (u64, Vec<Change>) {
        let queue = &mut *self.queue.lock();
        let (mut record, mut size) = (Vec::new(), 0);
        while size < RECORD
            && let Some(change) = queue.changes.pop_front()
        {
            size += change.size();
            record.push(change);
        }
        queue.size -= size;
        queue.due = queue.due.filter(|_| !queue.changes.is_empty());
        (queue.sealed, record)
    }

    /// All changes before this number are on the host's disk.
    pub fn confirm(&self, end: u64) {
        let mut queue = self.queue.lock();
        // A snapshot covers changes that were never taken.
        while queue.made - (queue.changes.len() as u64) < end
            && let Some(change) = queue.changes.pop_front()
        {
            queue.size -= change.size();
        }
        queue.sealed = queue.sealed.max(end);
        queue.is_failing = false;
        self.is_sealed.store(queue.sealed == queue.made, Release);
        let count = queue.waiters.partition_point(|(awaited, _)| *awaited <= queue.sealed);
        self.answer(queue, count, Ok(()));
    }

    pub fn put_back(&self, record: Vec<Change>) {
        let mut queue = self.queue.lock();
        queue.size += record.iter().map(Change::size).sum::<usize>();
        record.into_iter().rev().for_each(|change| queue.changes.push_front(change));
        queue.due = Some(Instant::now());
    }

    /// Fails all who wait, and all writers from now until a [`Backlog::confirm`].
    pub fn fail(&self, fault: Fault) {
        let mut queue = self.queue.lock();
        (queue.is_failing, queue.due) = (true, Some(Instant::now() + RETRY));
        let count = queue.waiters.len();
        self.answer(queue, count, Err(fault));
    }

    fn answer(&self, mut queue: MutexGuard<Queue>, count: usize, result: Result<(), Fault>) {
        let waiters: Vec<_> = queue.waiters.drain(..count).collect();
        drop(queue);
        self.room.notify_all();
        waiters.into_iter().for_each(|(_, waiter)| waiter(result.clone()));
    }

    /// Gives the number of the first change that a snapshot taken now would lack.
    pub fn begin_rewrite(&self) -> u64 {
        let mut queue = self.queue.lock();
        queue.held = Some(0);
        queue.made
    }

    pub fn end_rewrite(&self) {
        self.queue.lock().held = None;
        self.room.notify_all();
    }
}
