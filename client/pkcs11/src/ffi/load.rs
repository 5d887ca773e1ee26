//! What the library does as it is loaded into a program.

use crate::state::fork;
use crate::sys::stderr::explain;

/// Runs as the library is loaded, so that the fork handlers are in place before any thread can hold
/// the module's lock.
#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = on_load;

extern "C" fn on_load() {
    // SAFETY: the handlers do not unwind, and the library is never unloaded.
    unsafe { libc::pthread_atfork(Some(fork::prepare), Some(fork::parent), Some(fork::child)) };
    // This library has its own copy of the standard library, so the hook affects no other code.
    std::panic::set_hook(Box::new(|panic| explain(panic)));
}
