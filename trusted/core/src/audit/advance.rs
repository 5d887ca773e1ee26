//! Entries that are sealed ahead of the uses that they cover, so that killing the enclave cannot
//! hide a use.
//!
//! Each says how often a caller may have used a key or a function beyond what the log shows. They
//! are kept in the store's root, which is rewritten in place, so they can be written on a full disk
//! too. A clean exit withdraws them. After any other exit, the next boot moves them into the log.

use std::collections::BTreeMap;

use donjon_protocol::audit::{Entry, Event, MAY};
use donjon_protocol::fault::Fault;

use super::pending::{EventRef, PendingEntries, now};

/// How many uses one write covers depends on the caller's rate, within these bounds.
const FEWEST_USES: u64 = 256;
const MOST_USES: u64 = 1 << 20;
/// Once a caller has this many targets, one entry with the target `*` covers the rest.
const TARGETS_PER_CALLER: usize = 256;
/// Once all callers together have this many targets, each may have only `FEW_TARGETS`.
const TARGETS: usize = 1024;
const FEW_TARGETS: usize = 8;

#[derive(Default)]
pub struct Advances {
    all: Vec<Advance>,
    positions: BTreeMap<Event, usize>,
    shares: BTreeMap<String, usize>,
    latest: usize,
    /// The entries that earlier boots have left. They stay here until they are in the log.
    pub inherited: Vec<Entry>,
    is_closed: bool,
}

struct Advance {
    event: Event,
    time: u64,
    /// The uses that are covered, and not yet made.
    left: u64,
    /// The uses that are made, and not yet in the log.
    unsealed: u64,
    /// The entry is renewed once `left` has fallen to this.
    low: u64,
    is_renewing: bool,
    is_confirmed: bool,
}

/// How well a use is covered. The number is the position of the entry that is to be renewed.
pub enum Coverage {
    Ample,
    Low(usize),
    /// The use is not covered, and must wait for a renewal.
    Spent(usize),
    /// This is the first use of its kind in this boot, so a coordinator must record the entry first.
    /// A copy that is cut off can then go on with what it was doing, but begin nothing else.
    Unconfirmed(usize),
}

impl Advances {
    /// Counts a use, if it is covered.
    pub fn draw(&mut self, occurred: EventRef) -> Result<Coverage, Fault> {
        self.check_open()?;
        if !self.all.get(self.latest).is_some_and(|it| occurred.is(&it.event)) {
            self.latest = self.position_of(occurred.event());
        }
        let advance = &mut self.all[self.latest];
        if advance.left == 0 {
            return Ok(Coverage::Spent(self.latest));
        } else if !advance.is_confirmed {
            return Ok(Coverage::Unconfirmed(self.latest));
        }
        (advance.left, advance.unsealed) = (advance.left - 1, advance.unsealed + 1);
        let is_due =
            advance.left <= advance.low && !std::mem::replace(&mut advance.is_renewing, true);
        Ok(if is_due { Coverage::Low(self.latest) } else { Coverage::Ample })
    }

    fn position_of(&mut self, mut event: Event) -> usize {
        if let Some(position) = self.positions.get(&event) {
            return *position;
        }
        let has_room = self.all.len() + self.inherited.len() < TARGETS;
        let share = self.shares.entry(event.caller.clone()).or_default();
        if *share >= if has_room { TARGETS_PER_CALLER } else { FEW_TARGETS } {
            event.target = "*".into();
        }
        *self.positions.entry(event.clone()).or_insert_with(|| {
            *share += 1;
            let advance = Advance {
                event,
                time: 0,
                left: 0,
                unsealed: 0,
                low: 0,
                is_renewing: false,
                is_confirmed: false,
            };
            self.all.push(advance);
            self.all.len() - 1
        })
    }

    fn check_open(&self) -> Result<(), Fault> {
        if self.is_closed { Err(Fault::interrupted("the enclave is ending")) } else { Ok(()) }
    }

    /// How many more uses to cover, and the entries that say so. `None` if enough are left.
    pub fn renewal(&mut self, position: usize) -> Result<Option<(u64, Vec<Entry>)>, Fault> {
        self.check_open()?;
        let advance = &mut self.all[position];
        if advance.left > advance.low {
            return Ok(None);
        }
        let more = advance.unsealed.saturating_mul(8).clamp(FEWEST_USES, MOST_USES);
        (advance.time, advance.left) = (now(), advance.left + more);
        let entries = self.entries();
        self.all[position].left -= more;
        Ok(Some((more, entries)))
    }

    /// To be called once the entries of a [`Self::renewal`] are sealed.
    pub fn extend(&mut self, position: usize, more: u64) {
        let advance = &mut self.all[position];
        advance.left += more;
        (advance.low, advance.is_renewing) = (more / 2, false);
    }

    pub fn confirm(&mut self, position: usize) {
        self.all[position].is_confirmed = true;
    }

    pub fn unsealed(&self) -> Vec<u64> {
        self.all.iter().map(|advance| advance.unsealed).collect()
    }

    /// To be called once the uses that [`Self::unsealed`] returned are in the log.
    pub fn settle(&mut self, sealed: &[u64]) {
        self.all.iter_mut().zip(sealed).for_each(|(advance, uses)| advance.unsealed -= uses);
    }

    /// No further use is covered.
    pub fn close(&mut self) {
        self.is_closed = true;
        self.all.iter_mut().for_each(|advance| advance.left = 0);
    }

    pub fn entries(&self) -> Vec<Entry> {
        let own = self.all.iter().filter(|it| it.left + it.unsealed > 0).map(|advance| {
            let operation = format!("{MAY}{}", advance.event.operation);
            let event = Event { operation, ..advance.event.clone() };
            Entry { time: advance.time, event, count: advance.left + advance.unsealed }
        });
        let mut merged = PendingEntries::default();
        merged.prepend(self.inherited.iter().cloned().chain(own));
        merged.entries
    }
}
