//! The few functions of `erl_nif.h` that the NIFs need, behind a safe interface. `beam.smp` exports
//! them.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr;

pub type ErlNifEnv = *mut c_void;

/// An `ERL_NIF_TERM`. Outside this module, one can only be had from a [`NifCall`].
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct ErlNifTerm(usize);

#[repr(C)]
struct ErlNifBinary {
    size: usize,
    data: *const u8,
    reserved: [usize; 3],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct ErlNifPid(ErlNifTerm);

unsafe extern "C" {
    fn enif_alloc_env() -> ErlNifEnv;
    fn enif_free_env(env: ErlNifEnv);
    fn enif_binary_to_term(
        env: ErlNifEnv,
        data: *const u8,
        size: usize,
        term: *mut ErlNifTerm,
        options: c_uint,
    ) -> usize;
    fn enif_send(
        caller: ErlNifEnv,
        to: *const ErlNifPid,
        env: ErlNifEnv,
        message: ErlNifTerm,
    ) -> c_int;
    fn enif_self(env: ErlNifEnv, process: *mut ErlNifPid) -> *mut ErlNifPid;
    fn enif_get_long(env: ErlNifEnv, term: ErlNifTerm, number: *mut i64) -> c_int;
    fn enif_inspect_binary(env: ErlNifEnv, term: ErlNifTerm, binary: *mut ErlNifBinary) -> c_int;
    fn enif_make_atom(env: ErlNifEnv, name: *const c_char) -> ErlNifTerm;
    fn enif_make_new_binary(env: ErlNifEnv, size: usize, term: *mut ErlNifTerm) -> *mut u8;
    fn enif_make_badarg(env: ErlNifEnv) -> ErlNifTerm;
    fn enif_inspect_iolist_as_binary(
        env: ErlNifEnv,
        term: ErlNifTerm,
        binary: *mut ErlNifBinary,
    ) -> c_int;
    fn enif_consume_timeslice(env: ErlNifEnv, percent: c_int) -> c_int;
}

impl ErlNifPid {
    /// Sends a term in the external format, from a thread that is not the emulator's.
    pub fn send(self, term: &[u8]) -> bool {
        let mut message = ErlNifTerm(0);
        // SAFETY: a pid exists only once the emulator runs. The environment is allocated and freed
        // here, and `message` is sent only if it was decoded into that environment.
        unsafe {
            let env = enif_alloc_env();
            let sent = enif_binary_to_term(env, term.as_ptr(), term.len(), &mut message, 0) != 0
                && enif_send(ptr::null_mut(), &self, env, message) != 0;
            enif_free_env(env);
            sent
        }
    }
}

/// A running call of a NIF with `ARITY` arguments.
pub struct NifCall<const ARITY: usize> {
    env: ErlNifEnv,
    arguments: [ErlNifTerm; ARITY],
}

impl<const ARITY: usize> NifCall<ARITY> {
    /// # Safety
    /// The emulator has passed both to a NIF of this arity, and the result is dropped before that
    /// NIF returns.
    pub unsafe fn new(env: ErlNifEnv, arguments: *const ErlNifTerm) -> Self {
        // SAFETY: the emulator passes as many arguments as the NIF's arity.
        Self { env, arguments: unsafe { arguments.cast::<[ErlNifTerm; ARITY]>().read() } }
    }

    pub fn caller(&self) -> ErlNifPid {
        let mut pid = ErlNifPid(ErlNifTerm(0));
        // SAFETY: the environment of a running NIF belongs to a process, whose pid this writes.
        unsafe { enif_self(self.env, &mut pid) };
        pid
    }

    /// The argument at `index`, if it is an integer that fits.
    pub fn integer(&self, index: usize) -> Option<i64> {
        let mut number = 0;
        // SAFETY: the term belongs to this environment, and a C `long` has 64 bits here.
        let fits = unsafe { enif_get_long(self.env, self.arguments[index], &mut number) } != 0;
        fits.then_some(number)
    }

    /// The argument at `index`, if it is a binary.
    pub fn binary(&self, index: usize) -> Option<&[u8]> {
        let mut binary = ErlNifBinary { size: 0, data: ptr::null(), reserved: [0; 3] };
        // SAFETY: the term belongs to this environment, and `binary` has the layout of the C type.
        let is_binary =
            unsafe { enif_inspect_binary(self.env, self.arguments[index], &mut binary) } != 0;
        // SAFETY: an argument's bytes live until the NIF returns, and so for longer than `self`.
        is_binary.then(|| unsafe { donjon_c_library::bytes(binary.data.cast(), binary.size) })
    }

    /// The argument at `index` in one piece, if it is an iolist.
    pub fn iolist(&self, index: usize) -> Option<&[u8]> {
        let (term, mut flat) =
            (self.arguments[index], ErlNifBinary { size: 0, data: ptr::null(), reserved: [0; 3] });
        // SAFETY: the term belongs to this environment, and `flat` has the layout of the C type.
        let is_iolist = unsafe { enif_inspect_iolist_as_binary(self.env, term, &mut flat) } != 0;
        // SAFETY: the emulator keeps the flattened bytes until the NIF returns.
        is_iolist.then(|| unsafe { donjon_c_library::bytes(flat.data.cast(), flat.size) })
    }

    pub fn make_atom(&self, name: &CStr) -> ErlNifTerm {
        // SAFETY: the name is a C string, which the emulator copies.
        unsafe { enif_make_atom(self.env, name.as_ptr()) }
    }

    pub fn make_binary(&self, bytes: &[u8]) -> ErlNifTerm {
        let mut term = ErlNifTerm(0);
        // SAFETY: a new binary has room for the size that was asked for.
        unsafe {
            enif_make_new_binary(self.env, bytes.len(), &mut term)
                .copy_from(bytes.as_ptr(), bytes.len())
        };
        term
    }

    /// The NIF must return the result.
    pub fn raise_badarg(&self) -> ErlNifTerm {
        // SAFETY: this only marks the environment of the running NIF.
        unsafe { enif_make_badarg(self.env) }
    }

    /// Tells the scheduler how much of the caller's time slice the work has taken.
    pub fn consume_timeslice(&self, percent: usize) {
        // SAFETY: the environment is the calling process's, and the share is from 1 to 100.
        unsafe { enif_consume_timeslice(self.env, percent.clamp(1, 100) as c_int) };
    }
}
