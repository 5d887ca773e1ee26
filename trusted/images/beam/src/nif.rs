//! The NIFs of `donjon_enclave.erl`.

mod api;
mod cluster;

use std::ffi::{c_char, c_int, c_uint};

use donjon_erlang_terms as term;

use crate::agent::AGENT;
use crate::emulator::IMAGE;
use crate::services;
pub use api::ErlNifPid;
use api::{ErlNifEnv, ErlNifTerm, NifCall};

fn attach(call: &NifCall<0>) -> ErlNifTerm {
    AGENT.attach(call.caller());
    call.make_atom(c"ok")
}

fn respond(call: &NifCall<3>) -> ErlNifTerm {
    let (Some(id), Some(outcome), Some(body)) = (call.integer(0), call.integer(1), call.binary(2))
    else {
        return call.raise_badarg();
    };
    AGENT.respond(id, outcome, body);
    call.make_atom(c"ok")
}

fn serve(call: &NifCall<3>) -> ErlNifTerm {
    let [Some(operation), Some(key), Some(data)] = [0, 1, 2].map(|index| call.binary(index)) else {
        return call.raise_badarg();
    };
    call.make_binary(&term::encode(&services::serve(operation, key, data)))
}

#[repr(C)]
struct ErlNifFunc {
    name: *const c_char,
    arity: c_uint,
    body: unsafe extern "C" fn(ErlNifEnv, c_int, *const ErlNifTerm) -> ErlNifTerm,
    flags: c_uint,
}

/// A row of the table of NIFs, for a safe function that takes a [`NifCall`].
macro_rules! nif {
    ($name:literal, $arity:literal, $body:path, $flags:expr) => {{
        unsafe extern "C" fn body(
            env: ErlNifEnv,
            _: c_int,
            arguments: *const ErlNifTerm,
        ) -> ErlNifTerm {
            // SAFETY: only the emulator calls this, with the arity that the row gives. The call is
            // only lent, so it is dropped before this returns.
            let call: NifCall<$arity> = unsafe { NifCall::new(env, arguments) };
            $body(&call)
        }
        ErlNifFunc { name: $name.as_ptr(), arity: $arity, body, flags: $flags }
    }};
}

/// The layout of version 2.14, which every supported OTP loads.
#[repr(C)]
pub struct ErlNifEntry {
    major: c_int,
    minor: c_int,
    module: *const c_char,
    function_count: c_int,
    functions: *const ErlNifFunc,
    callbacks: [usize; 4],
    vm_variant: *const c_char,
    options: c_uint,
    resource_type_init_size: usize,
    min_erts: *const c_char,
}

#[unsafe(no_mangle)]
extern "C" fn nif_init() -> *const ErlNifEntry {
    const DIRTY_CPU: c_uint = 1;
    const DIRTY_IO: c_uint = 2;
    const FUNCTIONS: &[ErlNifFunc] = &[
        nif!(c"attach", 0, attach, 0),
        nif!(c"respond", 3, respond, 0),
        nif!(c"respond_large", 3, respond, DIRTY_CPU),
        nif!(c"serve", 3, serve, DIRTY_IO),
        nif!(c"attach_cluster", 0, cluster::attach, DIRTY_IO),
        nif!(c"dial", 1, cluster::dial, DIRTY_IO),
        nif!(c"hear_of", 1, cluster::hear_of, DIRTY_IO),
        nif!(c"hang_up", 1, cluster::hang_up, 0),
        nif!(c"release", 1, cluster::release, 0),
        nif!(c"seal", 2, cluster::seal, 0),
        nif!(c"open", 3, cluster::open, 0),
    ];
    if !donjon_workload::shares_the_cores_process() {
        donjon_workload::attach(&IMAGE);
    }
    const {
        &ErlNifEntry {
            major: 2,
            minor: 14,
            module: c"donjon_enclave".as_ptr(),
            function_count: FUNCTIONS.len() as c_int,
            functions: FUNCTIONS.as_ptr(),
            callbacks: [0; 4],
            vm_variant: c"beam.vanilla".as_ptr(),
            options: 1,
            resource_type_init_size: 0,
            min_erts: c"erts-13.0".as_ptr(),
        }
    }
}
