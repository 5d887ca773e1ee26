//! Keeps the arguments of Erlang's programs, and every program's variables, out of `/proc`.
//!
//! A host shows each process's arguments to all its users, and an emulator's hold its cookie and
//! all of `vm.args`. So these programs are started with their arguments in variables, which are
//! put back before `main`. Every process of a `beam` workload has this library preloaded.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::null;
use std::sync::OnceLock;

/// The prefix of the variables that hold concealed arguments. The argument's number follows it.
const ARGUMENT: &str = "DONJON_ARGUMENT_";
const EMULATOR: &str = "beam.smp";
/// The programs through which a start script reaches the emulator, or that are given the cookie.
const CONCEALED: [&str; 8] =
    [EMULATOR, "dyn_erl", "elixir", "erl", "erl_call", "erlexec", "escript", "iex"];
/// The core's socket, which the main emulator needs. Only a start script and its children have it.
const CONTROL_DESCRIPTOR: c_int = 900;

/// C strings, up to a null pointer.
type Words = *const *const c_char;
type ProgramMain = unsafe extern "C" fn(c_int, Words, Words) -> c_int;
type ExecFunction = unsafe extern "C" fn(*const c_char, Words, Words) -> c_int;
type Opaque = *mut c_void;
type Start =
    unsafe extern "C" fn(ProgramMain, c_int, Words, Opaque, Opaque, Opaque, Opaque) -> c_int;

unsafe extern "C" {
    static mut environ: Words;
}

/// # Safety
/// The C library has a function of this name and of type `T`.
unsafe fn real<T>(name: &CStr) -> T {
    // SAFETY: by the contract above, `T` is a pointer to that function.
    unsafe { std::mem::transmute_copy(&libc::dlsym(libc::RTLD_NEXT, name.as_ptr())) }
}

/// # Safety
/// `words` is null, or as its type says. The strings outlive the result.
unsafe fn read<'a>(words: Words) -> Vec<&'a CStr> {
    if words.is_null() {
        return Vec::new();
    }
    // SAFETY: by the contract above, and nothing past the null pointer is read.
    let pointers = (0..).map(|index| unsafe { *words.add(index) }).take_while(|it| !it.is_null());
    // SAFETY: by the contract above.
    pointers.map(|word| unsafe { CStr::from_ptr(word) }).collect()
}

fn pointers(words: impl IntoIterator<Item = *const c_char>) -> Vec<*const c_char> {
    words.into_iter().chain([null()]).collect()
}

/// Runs before `main`, while the process has one thread. Rust's runtime and some programs read
/// their arguments here rather than in `main`, so this is where they are replaced.
#[unsafe(no_mangle)]
unsafe extern "C" fn __libc_start_main(
    main: ProgramMain,
    mut count: c_int,
    mut arguments: Words,
    init: Opaque,
    fini: Opaque,
    loader_fini: Opaque,
    stack: Opaque,
) -> c_int {
    execs();
    // SAFETY: no other thread runs, and the C library has set the variables up.
    let variables = unsafe { move_off_the_stack(environ, stack) };
    let mut concealed: Vec<_> = variables.iter().copied().filter_map(concealed_argument).collect();
    if !concealed.is_empty() {
        concealed.sort();
        // SAFETY: these are the kernel's arguments, which last as long as the process.
        let shown = unsafe { read(arguments) };
        let all = shown.into_iter().chain(concealed.into_iter().map(|(_, argument)| argument));
        let all = pointers(all.map(CStr::as_ptr)).leak();
        (count, arguments) = (all.len() as c_int - 1, all.as_ptr());
        let kept = variables.into_iter().filter(|it| concealed_argument(it).is_none());
        // SAFETY: no other thread runs, and the list lives for good.
        unsafe { environ = pointers(kept.map(CStr::as_ptr)).leak().as_ptr() };
    }
    // SAFETY: that is the function's type, and it gets what the C library expects.
    unsafe {
        real::<Start>(c"__libc_start_main")(main, count, arguments, init, fini, loader_fini, stack)
    }
}

/// Copies the variables to the heap, and wipes the originals. `/proc` shows them where the kernel
/// has put them, which is above `stack`.
///
/// # Safety
/// `variables` is as its type says, and nothing else is using it or its strings.
unsafe fn move_off_the_stack(variables: Words, stack: Opaque) -> Vec<&'static CStr> {
    // SAFETY: by the contract above.
    let originals = unsafe { read(variables) }.into_iter().enumerate();
    let moved = originals.map(|(index, original)| {
        let (copy, start): (&'static CStr, _) = (Box::leak(original.into()), original.as_ptr());
        // SAFETY: by the contract above. The list and the stack are writable.
        unsafe {
            variables.cast_mut().add(index).write(copy.as_ptr());
            if start.addr() > stack.addr() {
                start.cast_mut().write_bytes(0, copy.count_bytes());
            }
        }
        copy
    });
    moved.collect()
}

fn concealed_argument(variable: &CStr) -> Option<(usize, &CStr)> {
    let rest = variable.to_bytes_with_nul().strip_prefix(ARGUMENT.as_bytes())?;
    let (number, value) = rest.split_at(rest.iter().position(|byte| *byte == b'=')?);
    Some((str::from_utf8(number).ok()?.parse().ok()?, CStr::from_bytes_with_nul(&value[1..]).ok()?))
}

fn is_named(path: &CStr, name: &str) -> bool {
    path.to_bytes().rsplit(|byte| *byte == b'/').next() == Some(name.as_bytes())
}

/// # Safety
/// As for `execve`. Of the arguments, only those that are `shown` stay arguments.
unsafe fn exec_concealed(
    exec: ExecFunction,
    path: &CStr,
    shown: &[&CStr],
    rest: &[&CStr],
    variables: Words,
) -> c_int {
    let hidden = rest.iter().enumerate().flat_map(|(number, word)| {
        CString::new([format!("{ARGUMENT}{number}=").as_bytes(), word.to_bytes()].concat())
    });
    let hidden: Vec<CString> = hidden.collect();
    // SAFETY: by the contract above.
    let variables = unsafe { read(variables) }.into_iter().chain(hidden.iter().map(|it| &**it));
    let (shown, variables) =
        (pointers(shown.iter().map(|it| it.as_ptr())), pointers(variables.map(CStr::as_ptr)));
    // SAFETY: both lists end in a null pointer, and their strings are alive.
    unsafe { exec(path.as_ptr(), shown.as_ptr(), variables.as_ptr()) }
}

/// # Safety
/// As for `execve`.
unsafe fn exec_by(
    exec: ExecFunction,
    path: *const c_char,
    arguments: Words,
    variables: Words,
) -> c_int {
    // SAFETY: by the contract above, `path` is a C string.
    let name = unsafe { CStr::from_ptr(path) };
    // For any other program nothing is allocated, since the caller may have been forked from a
    // process with threads.
    let is_concealed = CONCEALED.iter().any(|it| is_named(name, it));
    // SAFETY: by the contract above, `arguments` is null or ends in a null pointer.
    let words = is_concealed.then(|| unsafe { read(arguments) });
    match words.as_deref() {
        // SAFETY: by the contract above, `variables` is as `execve` takes it.
        Some([first, rest @ ..]) => unsafe {
            exec_concealed(exec, name, &[first], rest, variables)
        },
        // SAFETY: the caller's own arguments are passed on unchanged.
        _ => unsafe { exec(path, arguments, variables) },
    }
}

/// The C library's `execve` and `execvpe`. They are looked up at the start, since `dlsym` takes a
/// lock that another thread may have held at a fork.
fn execs() -> &'static (ExecFunction, ExecFunction) {
    static EXECS: OnceLock<(ExecFunction, ExecFunction)> = OnceLock::new();
    // SAFETY: both functions have that type.
    EXECS.get_or_init(|| unsafe { (real(c"execve"), real(c"execvpe")) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execve(path: *const c_char, arguments: Words, variables: Words) -> c_int {
    // SAFETY: the caller keeps the contract of `execve`.
    unsafe { exec_by(execs().0, path, arguments, variables) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execvp(name: *const c_char, arguments: Words) -> c_int {
    // SAFETY: the caller keeps the contract of `execvp`.
    unsafe { exec_by(execs().1, name, arguments, environ) }
}

/// This is how `erlexec` starts the emulator. That start goes through the core's program.
#[unsafe(no_mangle)]
unsafe extern "C" fn execv(path: *const c_char, arguments: Words) -> c_int {
    // SAFETY: by the contract of `execv`, `path` is a C string.
    let name = unsafe { CStr::from_ptr(path) };
    // SAFETY: this only asks whether the descriptor is open.
    let has_control_socket = || unsafe { libc::fcntl(CONTROL_DESCRIPTOR, libc::F_GETFD) } >= 0;
    if !is_named(name, EMULATOR) || !has_control_socket() {
        // SAFETY: `execv` is `execve` with the process's own variables.
        return unsafe { exec_by(execs().0, path, arguments, environ) };
    }
    // SAFETY: by the contract of `execv`, `arguments` ends in a null pointer.
    let arguments = unsafe { read(arguments) };
    let (shown, rest) = ([c"/core", c"emulator", name], arguments.get(1..).unwrap_or_default());
    // SAFETY: `environ` is as `execve` takes it.
    unsafe { exec_concealed(execs().0, shown[0], &shown, rest, environ) }
}
