//! What `donjon_cluster.erl` and `donjon_link.erl` ask of the core.
//!
//! These NIFs raise no exception. When one cannot do its work, it gives the atom `closed`.

use std::cell::RefCell;
use std::sync::Arc;

use donjon_core::ServiceRequest;
use donjon_workload::ask;

use super::api::{ErlNifTerm, NifCall};
use crate::peers::{PEERS, PeerLink};

/// How many bytes take a hundredth of a scheduler's time slice.
const BYTES_A_PERCENT: usize = 16 << 10;

thread_local! {
    static SCRATCH: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

pub fn attach(call: &NifCall<0>) -> ErlNifTerm {
    PEERS.attach(call.caller());
    call.make_atom(c"ok")
}

pub fn dial(call: &NifCall<1>) -> ErlNifTerm {
    let Some(node) = call.binary(0) else { return call.make_atom(c"closed") };
    let _ = ask(ServiceRequest::Dial(String::from_utf8_lossy(node).into()));
    call.make_atom(c"ok")
}

pub fn hear_of(call: &NifCall<1>) -> ErlNifTerm {
    let Some(roster) = call.binary(0) else { return call.make_atom(c"closed") };
    let _ = ask(ServiceRequest::HearOf(roster.to_vec().into()));
    call.make_atom(c"ok")
}

/// This one gives `ok` even if the link is gone already.
pub fn hang_up(call: &NifCall<1>) -> ErlNifTerm {
    if let Some(link) = link(call) {
        link.hang_up();
    }
    call.make_atom(c"ok")
}

pub fn release(call: &NifCall<1>) -> ErlNifTerm {
    let Some(id) = call.integer(0) else { return call.make_atom(c"closed") };
    PEERS.release(id as u64);
    call.make_atom(c"ok")
}

pub fn seal(call: &NifCall<2>) -> ErlNifTerm {
    let (Some(link), Some(plain)) = (link(call), call.iolist(1)) else {
        return call.make_atom(c"closed");
    };
    produce(call, |sealed| {
        link.seal(plain, sealed);
        true
    })
}

pub fn open(call: &NifCall<3>) -> ErlNifTerm {
    let (Some(link), Some(earlier), Some(sealed)) = (link(call), call.binary(1), call.binary(2))
    else {
        return call.make_atom(c"closed");
    };
    produce(call, |plain| {
        plain.extend_from_slice(earlier);
        link.open(sealed, plain)
    })
}

/// The link whose id is the first argument.
fn link<const ARITY: usize>(call: &NifCall<ARITY>) -> Option<Arc<PeerLink>> {
    PEERS.link(call.integer(0)? as u64)
}

/// A binary of what `fill` writes, or `closed` if `fill` gives false.
fn produce<const ARITY: usize>(
    call: &NifCall<ARITY>,
    fill: impl FnOnce(&mut Vec<u8>) -> bool,
) -> ErlNifTerm {
    SCRATCH.with_borrow_mut(|bytes| {
        bytes.clear();
        if !fill(bytes) {
            return call.make_atom(c"closed");
        }
        let binary = call.make_binary(bytes);
        call.consume_timeslice(bytes.len() / BYTES_A_PERCENT);
        binary
    })
}
