//! The last of what a named enclave's workload printed, and its last crash dump.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use donjon_protocol::fault::Fault;
use donjon_protocol::session::{Answer, Stream};
use parking_lot::Mutex;

use crate::link::Link;
use crate::store::Store;

const JOURNAL: &str = "log";
const CRASH_JOURNAL: &str = "crash";
const KEPT: usize = 1 << 20;

#[derive(Default)]
pub struct Logs {
    tail: Mutex<Tail>,
    flushing: Mutex<()>,
}

#[derive(Default)]
struct Tail {
    text: VecDeque<u8>,
    /// How much at the end of `text` is not sealed yet.
    unsealed: usize,
    followers: Vec<(Weak<Link>, u64)>,
}

impl Tail {
    fn keep(&mut self, bytes: &[u8]) {
        self.text.extend(bytes);
        self.text.drain(..self.text.len().saturating_sub(KEPT));
    }
}

impl Logs {
    pub fn restore(&self, store: &Store) -> Result<(), Fault> {
        let mut tail = self.tail.lock();
        let newer = Vec::from(std::mem::take(&mut tail.text));
        store.read(JOURNAL).try_for_each(|record| record.map(|bytes| tail.keep(&bytes)))?;
        tail.keep(&newer);
        Ok(())
    }

    pub fn write(&self, bytes: &[u8]) {
        let mut tail = self.tail.lock();
        tail.keep(bytes);
        tail.unsealed = KEPT.min(tail.unsealed + bytes.len());
        tail.followers.retain(|(link, id)| {
            let Some(link) = link.upgrade() else { return false };
            match link.is_congested() {
                true => link.close(),
                false => link.send(*id, output(bytes)),
            }
            true
        });
    }

    pub fn flush(&self, store: &Store) -> Result<(), Fault> {
        let _in_order = self.flushing.lock();
        let start_afresh = store.size(JOURNAL) > 2 * KEPT as u64;
        let bytes: Vec<u8> = {
            let mut tail = self.tail.lock();
            let start = match std::mem::take(&mut tail.unsealed) {
                0 => return Ok(()),
                _ if start_afresh => 0,
                unsealed => tail.text.len() - unsealed,
            };
            tail.text.range(start..).copied().collect()
        };
        let sealed = match start_afresh {
            true => store.replace(JOURNAL, &bytes),
            false => store.append(JOURNAL, &bytes).map(drop),
        };
        sealed.inspect_err(|_| {
            let mut tail = self.tail.lock();
            tail.unsealed = tail.text.len().min(tail.unsealed + bytes.len());
        })
    }

    pub fn send(&self, link: &Arc<Link>, id: u64, follow: bool) {
        let mut tail = self.tail.lock();
        link.send(id, output(tail.text.make_contiguous()));
        tail.followers.retain(|(other, _)| other.strong_count() > 0 && other.as_ptr() != &**link);
        match follow {
            true => tail.followers.push((Arc::downgrade(link), id)),
            false => link.send(id, Answer::Done),
        }
    }
}

pub fn save_crash_dump(store: &Store, dump: &[u8]) -> Result<(), Fault> {
    store.replace(CRASH_JOURNAL, dump)
}

pub fn send_crash_dump(store: &Store, link: &Arc<Link>, id: u64) -> Result<(), Fault> {
    if store.size(CRASH_JOURNAL) == 0 {
        return Err(Fault::failed("this enclave has no crash dump"));
    }
    for record in store.read(CRASH_JOURNAL) {
        link.stream(id, output(&record?));
    }
    Ok(())
}

fn output(bytes: &[u8]) -> Answer {
    Answer::Output(Stream::Output, bytes.to_vec().into())
}
