//! The few functions of `erl_nif.h` that `donjon_enclave.erl` needs. `beam.smp` exports them.

mod cluster;

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr;

use donjon_erlang_terms as term;

use crate::agent::AGENT;
use crate::emulator::EMULATOR;
use crate::services;

type Env = *mut c_void;
type Term = usize;

#[repr(C)]
struct Binary {
    size: usize,
    data: *const u8,
    reserved: [usize; 3],
}

unsafe extern "C" {
    fn enif_alloc_env() -> Env;
    fn enif_free_env(env: Env);
    fn enif_binary_to_term(
        env: Env,
        data: *const u8,
        size: usize,
        term: *mut Term,
        options: c_uint,
    ) -> usize;
    fn enif_send(caller: Env, to: *const Process, env: Env, message: Term) -> c_int;
    fn enif_self(env: Env, process: *mut Process) -> *mut Process;
    fn enif_get_long(env: Env, term: Term, number: *mut i64) -> c_int;
    fn enif_inspect_binary(env: Env, term: Term, binary: *mut Binary) -> c_int;
    fn enif_make_atom(env: Env, name: *const c_char) -> Term;
    fn enif_make_new_binary(env: Env, size: usize, term: *mut Term) -> *mut u8;
    fn enif_make_badarg(env: Env) -> Term;
}

/// An `ErlNifPid`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Process(Term);

impl Process {
    /// Sends a term in the external format, from a thread that is not the emulator's.
    pub fn send(self, term: &[u8]) -> bool {
        let mut message = 0;
        // SAFETY: a `Process` exists only once the emulator runs, and the environment is our own.
        unsafe {
            let env = enif_alloc_env();
            let sent = enif_binary_to_term(env, term.as_ptr(), term.len(), &mut message, 0) != 0
                && enif_send(ptr::null_mut(), &self, env, message) != 0;
            enif_free_env(env);
            sent
        }
    }
}

unsafe extern "C" fn attach(env: Env, _: c_int, _: *const Term) -> Term {
    let mut process = Process(0);
    // SAFETY: the emulator passes the calling process's environment.
    unsafe {
        enif_self(env, &mut process);
        AGENT.attach(process);
        enif_make_atom(env, c"ok".as_ptr())
    }
}

unsafe extern "C" fn respond(env: Env, _: c_int, arguments: *const Term) -> Term {
    let (mut id, mut outcome) = (0, 0);
    // SAFETY: the emulator passes three arguments, which live until this returns.
    unsafe {
        let arguments = &*arguments.cast::<[Term; 3]>();
        let has_numbers = enif_get_long(env, arguments[0], &mut id) != 0
            && enif_get_long(env, arguments[1], &mut outcome) != 0;
        let Some(body) = binary(env, arguments[2]).filter(|_| has_numbers) else {
            return enif_make_badarg(env);
        };
        AGENT.respond(id, outcome, body);
        enif_make_atom(env, c"ok".as_ptr())
    }
}

unsafe extern "C" fn serve(env: Env, _: c_int, arguments: *const Term) -> Term {
    // SAFETY: the emulator passes three arguments, which live until this returns, and a new
    // binary has room for the size that was asked for.
    unsafe {
        let binaries = (*arguments.cast::<[Term; 3]>()).map(|term| binary(env, term));
        let [Some(operation), Some(key), Some(data)] = binaries else {
            return enif_make_badarg(env);
        };
        let (answer, mut term) = (term::encode(&services::serve(operation, key, data)), 0);
        enif_make_new_binary(env, answer.len(), &mut term).copy_from(answer.as_ptr(), answer.len());
        term
    }
}

/// # Safety
/// `term` is an argument of the NIF that is running, and the bytes are not used after it.
unsafe fn binary<'a>(env: Env, term: Term) -> Option<&'a [u8]> {
    let mut binary = Binary { size: 0, data: ptr::null(), reserved: [0; 3] };
    // SAFETY: by the contract above.
    unsafe {
        (enif_inspect_binary(env, term, &mut binary) != 0)
            .then(|| donjon_sgx_files::bytes(binary.data.cast(), binary.size))
    }
}

type Body = unsafe extern "C" fn(Env, c_int, *const Term) -> Term;

#[repr(C)]
struct Function {
    name: *const c_char,
    arity: c_uint,
    body: Body,
    flags: c_uint,
}

const fn function(name: &'static CStr, arity: c_uint, body: Body, flags: c_uint) -> Function {
    Function { name: name.as_ptr(), arity, body, flags }
}

/// An `ErlNifEntry` of version 2.14, which every supported OTP loads.
#[repr(C)]
pub struct Entry {
    major: c_int,
    minor: c_int,
    module: *const c_char,
    function_count: c_int,
    functions: *const Function,
    callbacks: [usize; 4],
    vm_variant: *const c_char,
    options: c_uint,
    resource_type_init_size: usize,
    min_erts: *const c_char,
}

#[unsafe(no_mangle)]
extern "C" fn nif_init() -> *const Entry {
    const DIRTY_CPU: c_uint = 1;
    const DIRTY_IO: c_uint = 2;
    const FUNCTIONS: &[Function] = &[
        function(c"attach", 0, attach, 0),
        function(c"respond", 3, respond, 0),
        function(c"respond_large", 3, respond, DIRTY_CPU),
        function(c"serve", 3, serve, DIRTY_IO),
        function(c"attach_cluster", 0, cluster::attach, DIRTY_IO),
        function(c"dial", 1, cluster::dial, DIRTY_IO),
        function(c"hear_of", 1, cluster::hear_of, DIRTY_IO),
        function(c"hang_up", 1, cluster::hang_up, 0),
        function(c"release", 1, cluster::release, 0),
        function(c"seal", 2, cluster::seal, 0),
        function(c"open", 3, cluster::open, 0),
    ];
    if !donjon_workload::shares_the_cores_process() {
        donjon_workload::attach(&EMULATOR);
    }
    const {
        &Entry {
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
