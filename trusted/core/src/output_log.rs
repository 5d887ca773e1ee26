//! What a named enclave's workload has printed, and its last crash dump.
//!
//! The log is a row of journals. When it grows too large, the oldest is removed.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::SystemTime;

use donjon_protocol::encoding::decode;
use donjon_protocol::fault::Fault;
use donjon_protocol::log::{Filter, LogEntry};
use donjon_protocol::session::{Answer, CHUNK, Stream};
use parking_lot::Mutex;

use crate::link::TlsLink;
use donjon_store::{Encoded, Store};

/// A journal's name is this plus its number. Each record is a list of entries.
const PREFIX: &str = "log-";
/// The log of 0.1.0, whose records are plain bytes. It counts as the oldest journal.
const UNTIMED: &str = "log";
const CRASH_JOURNAL: &str = "crash";
const KEPT: u64 = 64 << 20;
/// Once this much is unsealed, the thread that prints has to seal it.
const BACKLOG: usize = 512 << 10;
/// The most that waits in memory while the host takes no writes.
const MAX_UNSEALED: usize = 2 << 20;
/// The memory that an entry takes besides its bytes.
const OVERHEAD: usize = 64;

pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_micros() as u64)
}

#[derive(Default)]
pub struct OutputLog {
    tail: Mutex<Tail>,
    /// Held while entries move from the tail to the store.
    flushing: Mutex<()>,
}

#[derive(Default)]
struct Tail {
    unsealed: VecDeque<LogEntry>,
    size: usize,
    last_time: u64,
    followers: Vec<Follower>,
}

struct Follower {
    link: Weak<TlsLink>,
    id: u64,
    wants_times: bool,
}

fn weight(entry: &LogEntry) -> usize {
    entry.bytes.len() + OVERHEAD
}

/// The log's journals with their numbers, oldest first.
fn journals(store: &Store) -> Vec<(u64, String)> {
    let number = |name: &str| {
        if name == UNTIMED { Some(0) } else { name.strip_prefix(PREFIX)?.parse().ok() }
    };
    let mut found =
        Vec::from_iter(store.journals().into_iter().flat_map(|it| Some((number(&it)?, it))));
    found.sort();
    found
}

fn answer(entries: Vec<LogEntry>, wants_times: bool, are_new: bool) -> Answer {
    match wants_times {
        true => Answer::Log { entries, are_new },
        false => output(Vec::from_iter(entries.iter().flat_map(|it| it.bytes.iter().copied()))),
    }
}

impl OutputLog {
    /// Returns whether more than `BACKLOG` waits to be sealed.
    pub fn write(&self, bytes: &[u8]) -> bool {
        let tail = &mut *self.tail.lock();
        tail.last_time = now().max(tail.last_time + 1);
        let entry = LogEntry { time: tail.last_time, bytes: bytes.to_vec().into() };
        tail.followers.retain(|Follower { link, id, wants_times }| {
            let Some(link) = link.upgrade() else { return false };
            match link.is_congested() {
                true => link.close(),
                false => link.send(*id, answer(vec![entry.clone()], *wants_times, true)),
            }
            true
        });
        tail.size += weight(&entry);
        tail.unsealed.push_back(entry);
        while tail.size > MAX_UNSEALED {
            tail.size -= tail.unsealed.pop_front().as_ref().map_or(tail.size, weight);
        }
        tail.size > BACKLOG
    }

    /// `space` is asked how much more the host will store, since the log takes at most an eighth of
    /// the space.
    pub fn flush(&self, store: &Store, space: impl Fn() -> Option<u64>) -> Result<(), Fault> {
        let _in_order = self.flushing.lock();
        let entries = Vec::from(self.tail.lock().unsealed.clone());
        let mut rest = &entries[..];
        while !rest.is_empty() {
            let mut size = 0;
            let count = rest.iter().position(|entry| {
                size += weight(entry);
                size >= CHUNK
            });
            let record;
            (record, rest) = rest.split_at(count.map_or(rest.len(), |last| last + 1));
            store.append_unconfirmed(&newest_journal(store, &space), Encoded(record))?;
            let tail = &mut *self.tail.lock();
            let sealed =
                tail.unsealed.partition_point(|it| it.time <= record[record.len() - 1].time);
            tail.size -= tail.unsealed.drain(..sealed).map(|it| weight(&it)).sum::<usize>();
        }
        Ok(())
    }

    /// Sends what is kept, at the peer's pace. Without a filter, it goes as plain output.
    pub fn send(
        &self,
        store: &Store,
        link: &Arc<TlsLink>,
        id: u64,
        filter: Option<Filter>,
        follows: bool,
    ) -> Result<(), Fault> {
        let (wants_times, Filter { since, tail: lines }) =
            (filter.is_some(), filter.unwrap_or_default());
        let flushing = self.flushing.lock();
        let journals = Vec::from_iter(
            journals(store)
                .into_iter()
                .map(|(_, name)| (store.read(&name), store.read(&name), name)),
        );
        let unsealed = {
            let mut tail = self.tail.lock();
            tail.followers.retain(|it| it.link.strong_count() > 0 && it.link.as_ptr() != &**link);
            tail.followers.extend(follows.then(|| Follower {
                link: Arc::downgrade(link),
                id,
                wants_times,
            }));
            Vec::from_iter(tail.unsealed.iter().filter(|it| it.time >= since).cloned())
        };
        drop(flushing);

        // The journals are read twice: backwards to count lines, and then forwards.
        let mut count = count_lines(&unsealed, 0);
        let mut wanted = Vec::new();
        for (counted, records, name) in journals.into_iter().rev() {
            if lines.is_some_and(|lines| count > lines) {
                break;
            } else if lines.is_some() {
                let entries =
                    entries_of(store, &name, counted, since).collect::<Result<Vec<_>, _>>()?;
                count = count_lines(&entries.concat(), count);
            }
            wanted.push((records, name));
        }
        let mut surplus = lines.map_or(0, |lines| count.saturating_sub(lines));
        let sealed = wanted
            .into_iter()
            .rev()
            .flat_map(|(records, name)| entries_of(store, &name, records, since));
        for entries in sealed.chain([Ok(unsealed)]) {
            let mut entries = entries?;
            skip_lines(&mut entries, &mut surplus);
            if !entries.is_empty() && !link.stream(id, answer(entries, wants_times, false)) {
                break;
            }
        }
        if wants_times || !follows {
            link.send(id, Answer::Done);
        }
        Ok(())
    }
}

/// The journal to append to. If the newest is full, this names a new one, and removes the oldest
/// journals as needed.
fn newest_journal(store: &Store, space: impl Fn() -> Option<u64>) -> String {
    let all = journals(store);
    let mut total: u64 = all.iter().map(|(_, name)| store.size(name)).sum();
    let number = match all.last() {
        Some((1.., name)) if store.size(name) < (total / 4).clamp(256 << 10, KEPT / 16) => {
            return name.clone();
        }
        newest => newest.map_or(1, |(number, _)| number + 1),
    };
    let room = (total > 1 << 20).then(space).flatten();
    let kept = room.map_or(KEPT, |space| (space.saturating_add(total) / 8).clamp(1 << 20, KEPT));
    let surplus = all.iter().take_while(|(_, name)| {
        total -= store.size(name);
        total >= kept
    });
    let surplus = Vec::from_iter(surplus);
    if !surplus.is_empty() {
        // If this fails, it is tried again when the next journal begins.
        let _ = store.commit_unconfirmed(|change| {
            surplus.iter().for_each(|(_, name)| change.remove(name));
            Ok(())
        });
    }
    format!("{PREFIX}{number}")
}

/// If the journal is removed while it is being read, it ends there without an error.
fn entries_of<'a, R: Iterator<Item = Result<Vec<u8>, Fault>> + 'a>(
    store: &'a Store,
    name: &str,
    records: R,
    since: u64,
) -> impl Iterator<Item = Result<Vec<LogEntry>, Fault>> + use<'a, R> {
    let (is_untimed, name) = (name == UNTIMED, name.to_owned());
    records.take_while(move |record| record.is_ok() || store.size(&name) > 0).map(move |record| {
        let mut entries = match is_untimed {
            true => vec![LogEntry { time: 0, bytes: record?.into() }],
            false => decode(&record?).map_err(Fault::state)?,
        };
        entries.retain(|it| it.time >= since);
        Ok(entries)
    })
}

/// Counts the lines of `entries`, plus the `later` lines that follow them. An unfinished last line
/// counts too.
fn count_lines(entries: &[LogEntry], later: u64) -> u64 {
    let bytes = entries.iter().flat_map(|it| it.bytes.iter()).rev();
    bytes.fold(later, |lines, byte| lines + u64::from(*byte == b'\n' || lines == 0))
}

fn skip_lines(entries: &mut Vec<LogEntry>, lines: &mut u64) {
    entries.retain_mut(|entry| {
        let skipped = entry.bytes.iter().take_while(|byte| {
            let is_skipped = *lines > 0;
            *lines -= u64::from(is_skipped && **byte == b'\n');
            is_skipped
        });
        let skipped = skipped.count();
        entry.bytes.drain(..skipped);
        !entry.bytes.is_empty()
    });
}

pub fn save_crash_dump(store: &Store, dump: &[u8]) -> Result<(), Fault> {
    store.replace(CRASH_JOURNAL, dump)
}

pub fn send_crash_dump(store: &Store, link: &Arc<TlsLink>, id: u64) -> Result<(), Fault> {
    if store.size(CRASH_JOURNAL) == 0 {
        return Err(Fault::failed("this enclave has no crash dump"));
    }
    for record in store.read(CRASH_JOURNAL) {
        link.stream(id, output(record?));
    }
    Ok(())
}

fn output(bytes: Vec<u8>) -> Answer {
    Answer::Output(Stream::Output, bytes.into())
}
