//! Looks the rules' host names up for the relay, which must not wait for that.

use std::collections::BTreeMap;

use rustix::io::{Errno, Result};

use super::datagrams::Held;
use super::reactor::{Id, Message};
use super::relay::Context;

const MAX_WAITERS: usize = 1024;

pub enum Waiter {
    Dial(Id),
    Datagram(Held),
}

/// All that wait for the same names share one lookup, and keep their order.
#[derive(Default)]
pub struct Lookups(BTreeMap<Vec<String>, Vec<Waiter>>);

impl Lookups {
    /// The waiters, once [`Message::LookedUp`] has come.
    pub fn finish(&mut self, names: &[String]) -> Vec<Waiter> {
        self.0.remove(names).unwrap_or_default()
    }
}

pub fn start(cx: &mut Context, names: Vec<String>, waiter: Waiter) -> Result<()> {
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
