//! How many bytes and items of requests a caller may have in the enclave at once.

use std::sync::Arc;

use donjon_protocol::identity::Limits;
use donjon_protocol::session::MAX_MESSAGE;
use parking_lot::{Condvar, Mutex};

/// A small request can have a large answer, so their number is bounded too.
const CALLS_PER_CALLER: usize = 64;
/// An item may take one byte on the wire, but takes 32 in memory. So a caller may have one item
/// for each this many bytes of its allowance.
const BYTES_PER_ITEM: usize = 16;

#[derive(Default)]
struct Amount {
    bytes: usize,
    items: usize,
}

pub struct Allowance {
    free: Mutex<Amount>,
    /// The size of the largest request, which takes the whole allowance.
    request_limit: usize,
    returned: Condvar,
}

impl Allowance {
    pub fn within(limits: &Limits) -> Arc<Self> {
        let request_limit = MAX_MESSAGE.min(limits.memory as usize / 4);
        let free = Amount { bytes: request_limit, items: request_limit / BYTES_PER_ITEM };
        Arc::new(Self { free: free.into(), request_limit, returned: Condvar::new() })
    }

    pub fn request_limit(&self) -> usize {
        self.request_limit
    }

    /// The most items in a request.
    pub fn item_limit(&self) -> usize {
        self.request_limit / BYTES_PER_ITEM
    }

    /// Waits until the caller's earlier requests leave room for one of `size` bytes.
    pub fn reserve(self: &Arc<Self>, size: usize) -> Reservation {
        let bytes = size.max(self.request_limit / CALLS_PER_CALLER);
        let mut free = self.free.lock();
        self.returned.wait_while(&mut free, |free| free.bytes < bytes);
        free.bytes -= bytes;
        Reservation { allowance: Some(self.clone()), held: Amount { bytes, items: 0 } }
    }
}

/// One request's part of an allowance. It is given back when this is dropped.
#[derive(Default)]
pub struct Reservation {
    allowance: Option<Arc<Allowance>>,
    held: Amount,
}

impl Reservation {
    /// Waits until there is room to decode the request. This cannot deadlock, because a request
    /// that holds items never waits for more.
    pub fn add_items(&mut self, items: usize) {
        let Some(allowance) = &self.allowance else { return };
        let mut free = allowance.free.lock();
        allowance.returned.wait_while(&mut free, |free| free.items < items);
        free.items -= items;
        self.held.items += items;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if let Some(allowance) = &self.allowance {
            let mut free = allowance.free.lock();
            free.bytes += self.held.bytes;
            free.items += self.held.items;
            allowance.returned.notify_all();
        }
    }
}
