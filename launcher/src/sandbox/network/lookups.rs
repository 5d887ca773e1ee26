//! Looks the rules' host names up for the relay, which must not wait for that.

use std::collections::BTreeMap;

use rustix::io::{Errno, Result};

use super::datagrams::HeldDatagram;
use super::reactor::{Message, SourceId};
use super::relay::RelayContext;

const MAX_WAITERS: usize = 1024;

pub enum LookupWaiter {
    Dial(SourceId),
    Datagram(HeldDatagram),
}

/// All that wait for the same names share one lookup, and keep their order.
#[derive(Default)]
pub struct Lookups(BTreeMap<Vec<String>, Vec<LookupWaiter>>);

impl Lookups {
    /// The waiters, once [`Message::LookedUp`] has come.
    pub fn finish(&mut self, names: &[String]) -> Vec<LookupWaiter> {
        self.0.remove(names).unwrap_or_default()
    }
}

pub fn start(cx: &mut RelayContext, names: Vec<String>, waiter: LookupWaiter) -> Result<()> {
    let Lookups(waiting) = &mut cx.lookups;
    if waiting.values().map(Vec::len).sum::<usize>() >= MAX_WAITERS {
        return Err(Errno::AGAIN);
    }
    if !waiting.contains_key(&names) {
        let (names, known, mailbox) = (names.clone(), cx.names.clone(), cx.reactor.mailbox.clone());
        cx.host.spawn("lookup", move || {
            names.iter().for_each(|name| known.look_up(name));
            mailbox.post(Message::LookedUp(names));
        })?;
    }
    waiting.entry(names).or_default().push(waiter);
    Ok(())
}
