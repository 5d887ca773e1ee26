//! The crash dump that an emulator may leave.

pub const PATH: &str = "/tmp/erl_crash.dump";
pub const MAX_SIZE: usize = 16_000_000;

pub fn is_out_of_memory(dump: &[u8]) -> bool {
    String::from_utf8_lossy(&dump[..dump.len().min(512)]).lines().any(|line| {
        line.starts_with("Slogan: ")
            && line.contains("_alloc: Cannot ")
            && line.contains("allocate")
    })
}
