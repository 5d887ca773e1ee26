//! Which boot of an enclave may run, and how far its state has come.
//!
//! These are all the rules against rollback and forks. They do no I/O, so that `tests/model` checks
//! this very code. A boot is named by its signing key.

use donjon_protocol::coordinator::{Position, Term};
use donjon_protocol::crypto::{Nonce, PublicKey};
use donjon_protocol::fault::Fault;
use minicbor::{Decode, Encode};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Encode, Decode)]
pub struct Standing {
    /// The last that was given.
    #[n(0)]
    pub term: Option<Term>,
    /// The boot that has that term, unless it has been fenced.
    #[n(1)]
    pub holder: Option<PublicKey>,
    #[n(2)]
    pub recorded: Option<Position>,
    /// The boot whose state the owner has chosen, whatever is on record. It lapses as soon as any
    /// state is recorded, or another boot gets a term. Otherwise a host could use it much later.
    #[n(3)]
    pub chosen: Option<PublicKey>,
}

#[derive(Debug, PartialEq)]
pub enum RecordVerdict {
    Recorded,
    /// The boot has a term that this coordinator does not know, which shows that the coordinator has
    /// lost records. If the boot is genuine, [`Standing::adopt`] catches up.
    Ahead,
    Fenced,
}

impl Standing {
    /// The owner is about to open or make a store in this boot, or has it open there.
    pub fn enrol(&mut self, boot: PublicKey, is_restore: bool) {
        if is_restore {
            self.holder = None;
        }
        if is_restore || self.recorded.is_none() {
            self.chosen = Some(boot);
        }
    }

    pub fn withdraw(&mut self) {
        (self.holder, self.chosen) = (None, None);
    }

    /// Gives an attested boot the next term, unless its state is not the newest. `series` is random,
    /// and is used only for the first term.
    pub fn claim(
        &mut self,
        boot: PublicKey,
        found: Option<&Position>,
        is_by_owner: bool,
        series: Nonce,
    ) -> Result<Term, Fault> {
        let is_chosen = is_by_owner && self.chosen == Some(boot);
        match &self.recorded {
            _ if is_chosen => {}
            Some(recorded) => recorded.require(found)?,
            None => return Err(Fault::refused("it has no record of the enclave's state")),
        }
        let given = self.term.unwrap_or(Term { series, number: 0 });
        let last = found.map(|it| it.term).filter(|it| it.is_after(given)).unwrap_or(given);
        let number = last.number.checked_add(1).ok_or(Fault::refused("the terms are used up"))?;
        let term = Term { number, ..last };
        (self.term, self.holder, self.chosen) = (Some(term), Some(boot), is_chosen.then_some(boot));
        Ok(term)
    }

    /// Whether state at this position has had a term that this coordinator does not know.
    pub fn is_behind(&self, position: &Position) -> bool {
        self.term.is_some_and(|given| position.term.is_after(given))
    }

    pub fn record(&mut self, boot: PublicKey, position: &Position) -> RecordVerdict {
        if (self.holder, self.term) != (Some(boot), Some(position.term)) {
            let is_first = self.recorded.is_none() && self.chosen == Some(boot);
            return if is_first || self.is_behind(position) {
                RecordVerdict::Ahead
            } else {
                RecordVerdict::Fenced
            };
        }
        // A request that was held up may arrive after a later one.
        if self.recorded.as_ref().is_none_or(|recorded| position.covers(recorded)) {
            (self.recorded, self.chosen) = (Some(position.clone()), None);
        }
        RecordVerdict::Recorded
    }

    /// After [`RecordVerdict::Ahead`], for a boot that is attested.
    pub fn adopt(&mut self, boot: PublicKey, position: &Position) {
        let (term, recorded) = (Some(position.term), Some(position.clone()));
        *self = Self { term, holder: Some(boot), recorded, chosen: None };
    }
}
