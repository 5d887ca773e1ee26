//! Stops running Lua code. Until a limit is reached there is no hook, and so no cost.

use std::cell::Cell;
use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use mlua::ffi::{self, lua_Debug, lua_State};

use super::MainThread;

/// What Lua raises when memory runs out. It calls no error handler for it.
pub const OUT_OF_MEMORY: &std::ffi::CStr = c"not enough memory";
const SIGNAL: c_int = libc::SIGUSR1;

#[derive(Clone, Copy, PartialEq)]
pub enum Limit {
    Time,
    Memory,
}

thread_local! {
    /// The coroutine that this thread is running. A signal handler reads it.
    static RUNNING: AtomicPtr<lua_State> = const { AtomicPtr::new(null_mut()) };
    static REACHED: Cell<Option<Limit>> = const { Cell::new(None) };
}

/// Runs `work`, which runs Lua code. If a limit stopped that code, the limit is the error.
pub fn watch<T>(main: MainThread, work: impl FnOnce() -> T) -> Result<T, Limit> {
    switch_to(main.0);
    let result = work();
    switch_to(null_mut());
    REACHED.take().map_or(Ok(result), Err)
}

/// Keeps a script's debug hook from running during `work`.
pub fn without_hook<T>(MainThread(main): MainThread, work: impl FnOnce() -> T) -> T {
    // SAFETY: the caller holds the `Vm`, and these calls only read the state.
    let (hook, mask, count) = unsafe {
        (ffi::lua_gethook(main), ffi::lua_gethookmask(main), ffi::lua_gethookcount(main))
    };
    // SAFETY: the caller holds the `Vm`, and removing a hook cannot fail.
    unsafe { ffi::lua_sethook(main, None, 0, 0) };
    let result = work();
    // SAFETY: the caller still holds the `Vm`, and this is the hook that the state had.
    unsafe { ffi::lua_sethook(main, hook, mask, count) };
    result
}

pub fn reached() -> Option<Limit> {
    // A signal may have set it since this thread last looked.
    std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
    REACHED.get()
}

/// Makes every further instruction of this thread's Lua code fail, so that no `pcall` can recover.
pub fn stop_here(limit: Limit) {
    let running = RUNNING.with(|running| running.load(Relaxed));
    if !running.is_null() {
        REACHED.set(REACHED.get().or(Some(limit)));
        // SAFETY: a running coroutine is alive, and Lua allows this call in a signal handler.
        unsafe { ffi::lua_sethook(running, Some(hook), ffi::LUA_MASKCOUNT, 1) };
    }
}

unsafe extern "C-unwind" fn hook(state: *mut lua_State, _: *mut lua_Debug) {
    // SAFETY: a hook may raise an error, and has room for one value. The string always exists.
    unsafe {
        if reached().is_none() {
            return ffi::lua_sethook(state, None, 0, 0);
        }
        // Any other error would start the script's error handler here, where hooks are off.
        ffi::lua_pushstring(state, OUT_OF_MEMORY.as_ptr());
        ffi::lua_error(state)
    }
}

fn switch_to(coroutine: *mut lua_State) -> *mut lua_State {
    let before = RUNNING.with(|running| running.load(Relaxed));
    RUNNING.with(|running| running.store(coroutine, Relaxed));
    if let Some(limit) = reached() {
        stop_here(limit);
    }
    before
}

unsafe extern "C-unwind" {
    fn __real_lua_resume(
        it: *mut lua_State,
        from: *mut lua_State,
        n: c_int,
        results: *mut c_int,
    ) -> c_int;
    fn __real_lua_closethread(it: *mut lua_State, from: *mut lua_State) -> c_int;
}

// Each coroutine has a hook of its own, so the running one must be known. These two functions run a
// coroutine, and always return.

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn __wrap_lua_resume(
    coroutine: *mut lua_State,
    from: *mut lua_State,
    arguments: c_int,
    results: *mut c_int,
) -> c_int {
    let before = switch_to(coroutine);
    // SAFETY: the caller keeps the function's contract.
    let status = unsafe { __real_lua_resume(coroutine, from, arguments, results) };
    switch_to(before);
    status
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn __wrap_lua_closethread(
    coroutine: *mut lua_State,
    from: *mut lua_State,
) -> c_int {
    let before = switch_to(coroutine);
    // SAFETY: the caller keeps the function's contract.
    let status = unsafe { __real_lua_closethread(coroutine, from) };
    switch_to(before);
    status
}

/// A thread that can be told that its time is up.
#[derive(Clone, Copy)]
pub struct InterruptibleThread(libc::pthread_t);

impl InterruptibleThread {
    /// Installs the signal handler. Call it before any thread is interrupted.
    pub fn prepare() {
        extern "C" fn time_is_up(_: c_int) {
            stop_here(Limit::Time);
        }
        // SAFETY: the handler touches only this thread's own variables, and sets a hook.
        unsafe { libc::signal(SIGNAL, time_is_up as *const () as libc::sighandler_t) };
    }

    pub fn current() -> Self {
        // SAFETY: it has no preconditions.
        Self(unsafe { libc::pthread_self() })
    }

    pub fn interrupt(self) {
        // SAFETY: the thread is alive, since it takes its handle back from the watchdog before its
        // call returns.
        unsafe { libc::pthread_kill(self.0, SIGNAL) };
    }
}
