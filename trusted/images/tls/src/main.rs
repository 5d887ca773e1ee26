//! The tls image: ends TLS with keys that stay inside, and passes the stream to a back end.
//!
//! A [`crew`] of [`worker`]s, one for each core, takes each connection through its [`greeting`]
//! and then [`relay`]s it. The owner's configuration becomes a [`service`], which a reload swaps.

#![forbid(unsafe_code)]

mod coalescing;
mod credentials;
mod crew;
mod end;
mod greeting;
mod image;
mod metrics;
mod pinned;
mod prover;
mod proxy_header;
mod relay;
mod service;
mod site;
mod sockets;
mod table;
mod target;
mod tickets;
mod turn;
mod worker;

#[global_allocator]
static HEAP: donjon_keystore::WipingHeap = donjon_keystore::WipingHeap;

fn main() {
    donjon_keystore::lock_heap();
    donjon_core::main(&image::IMAGE);
    image::TERMINATOR.keep_house()
}
