//! The end of the emulator, and the crash dump that it may have left.

use std::fs;

use donjon_core::enclave;

pub const CRASH_DUMP: &str = "/tmp/erl_crash.dump";

pub fn exited(status: u8) -> ! {
    let dump = fs::read(CRASH_DUMP).ok();
    if dump.is_some() {
        // To write it the emulator has frozen its threads, and one may hold a lock of ours.
        enclave().end_if_stuck();
    }
    let header =
        String::from_utf8_lossy(dump.as_deref().map_or(&[], |it| &it[..it.len().min(512)]));
    let out_of_memory = header.lines().any(|line| {
        line.starts_with("Slogan: ")
            && line.contains("_alloc: Cannot ")
            && line.contains("allocate")
    });
    let cause = out_of_memory.then(|| enclave().identity.limits.memory_fault());
    donjon_files::record_streams();
    enclave().exited(status, dump.as_deref(), cause)
}
