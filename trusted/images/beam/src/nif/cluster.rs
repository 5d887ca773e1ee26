//! What `donjon_cluster.erl` and `donjon_link.erl` ask of the core.

use std::cell::RefCell;
use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;

use donjon_core::ServiceRequest;
use donjon_workload::ask;

use super::{
    Binary, Env, Process, Term, binary, enif_get_long, enif_make_atom, enif_make_new_binary,
    enif_self,
};
use crate::peers::{Link, PEERS};

unsafe extern "C" {
    fn enif_inspect_iolist_as_binary(env: Env, term: Term, binary: *mut Binary) -> c_int;
    fn enif_consume_timeslice(env: Env, percent: c_int) -> c_int;
}

/// How many bytes take a hundredth of a scheduler's time slice.
const BYTES_A_PERCENT: usize = 16 << 10;

thread_local! {
    static SCRATCH: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

/// Defines NIFs whose body may call the emulator with `env` and the arguments.
macro_rules! nifs {
    ($(fn $name:ident($env:ident $(, $argument:ident)*) $body:block)*) => {$(
        pub unsafe extern "C" fn $name($env: Env, _: c_int, arguments: *const Term) -> Term {
            // SAFETY: the emulator passes the calling process's environment, and as many arguments
            // as the table of functions says. They live until this returns.
            unsafe {
                let [$($argument),*] = *arguments.cast::<[Term; <[&str]>::len(&[$(stringify!($argument)),*])]>();
                $body.unwrap_or_else(|| enif_make_atom($env, c"closed".as_ptr()))
            }
        }
    )*};
}

nifs! {
    fn attach(env) {
        let mut keeper = Process(0);
        enif_self(env, &mut keeper);
        PEERS.attach(keeper);
        ok(env)
    }

    fn dial(env, node) {
        binary(env, node).map(|node| ask(ServiceRequest::Dial(String::from_utf8_lossy(node).into()))).and(ok(env))
    }

    fn hear_of(env, roster) {
        binary(env, roster).map(|roster| ask(ServiceRequest::HearOf(roster.to_vec().into()))).and(ok(env))
    }

    fn hang_up(env, id) {
        link(env, id).iter().for_each(|link| link.hang_up());
        ok(env)
    }

    fn release(env, id) {
        number(env, id).map(|id| PEERS.release(id)).and(ok(env))
    }

    fn seal(env, id, plain) {
        let mut flat = Binary { size: 0, data: ptr::null(), reserved: [0; 3] };
        link(env, id).filter(|_| enif_inspect_iolist_as_binary(env, plain, &mut flat) != 0).and_then(|link| {
            let plain = donjon_sgx_files::bytes(flat.data.cast(), flat.size);
            produce(env, |sealed| {
                link.seal(plain, sealed);
                true
            })
        })
    }

    fn open(env, id, earlier, sealed) {
        link(env, id).zip(binary(env, earlier).zip(binary(env, sealed))).and_then(|(link, (earlier, sealed))| {
            produce(env, |plain| {
                plain.extend_from_slice(earlier);
                link.open(sealed, plain)
            })
        })
    }
}

/// # Safety
/// Here and below, `env` and the terms are those of the NIF that is running.
unsafe fn ok(env: Env) -> Option<Term> {
    // SAFETY: by the contract.
    Some(unsafe { enif_make_atom(env, c"ok".as_ptr()) })
}

unsafe fn number(env: Env, term: Term) -> Option<u64> {
    let mut number = 0;
    // SAFETY: by the contract.
    (unsafe { enif_get_long(env, term, &mut number) } != 0).then_some(number as u64)
}

unsafe fn link(env: Env, id: Term) -> Option<Arc<Link>> {
    // SAFETY: by the contract.
    PEERS.link(unsafe { number(env, id) }?)
}

/// A binary of what `fill` writes, if it gives true.
unsafe fn produce(env: Env, fill: impl FnOnce(&mut Vec<u8>) -> bool) -> Option<Term> {
    SCRATCH.with_borrow_mut(|bytes| {
        bytes.clear();
        let mut term = 0;
        // SAFETY: by the contract. A new binary has room for the size that was asked for.
        fill(bytes).then(|| unsafe {
            enif_make_new_binary(env, bytes.len(), &mut term)
                .copy_from(bytes.as_ptr(), bytes.len());
            enif_consume_timeslice(env, (bytes.len() / BYTES_A_PERCENT).clamp(1, 100) as c_int);
            term
        })
    })
}
