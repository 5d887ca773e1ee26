//! The end of an emulator that shares the core's process, and the crash dump that it may have left.

use std::fs;

use donjon_beam_driver::crash_dump;

pub fn exited(status: u8) -> ! {
    let (core, dump) = (donjon_core::global(), fs::read(crash_dump::PATH).ok());
    if dump.is_some() {
        // The emulator froze its threads to write the dump, and one may hold a lock of ours.
        core.shutdown.end_if_stuck();
    }
    let is_out_of_memory = dump.as_deref().is_some_and(crash_dump::is_out_of_memory);
    let cause = is_out_of_memory.then(|| core.identity.limits.memory_fault());
    core.shutdown.exited(status, dump.as_deref(), cause)
}
