//! Ports that stay free until a test uses them.
//!
//! No port is probed by binding it. A child that another test is starting would inherit the socket
//! for a moment, and so keep the port in use.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::ops::Range;
use std::sync::Mutex;

/// These lie below the ephemeral ports of outgoing connections, and the fixed ones of
/// tests/formats.
const PORTS: Range<u16> = 10_000..30_000;
const BLOCK: u16 = 250;

/// What is left of the block that was claimed last.
static FREE: Mutex<Vec<u16>> = Mutex::new(Vec::new());

/// No other test gets it, in this process or another.
pub fn free_port() -> u16 {
    let mut free = FREE.lock().unwrap();
    while free.is_empty() {
        let first = PORTS.step_by(BLOCK.into()).find(claim).expect("a block of ports is free");
        let used = ports_in_use();
        free.extend((first..first + BLOCK).filter(|port| !used.contains(port)));
    }
    free.pop().unwrap()
}

/// Takes a block of ports for as long as this process lives, unless another process has it.
fn claim(block: &u16) -> bool {
    let path = std::env::temp_dir().join(format!("donjon-ports-{block}.lock"));
    let file = File::create_new(&path).or_else(|_| File::open(&path)).ok();
    file.filter(|file| file.try_lock().is_ok()).map(std::mem::forget).is_some()
}

/// This includes closed connections, since they keep out a server without `SO_REUSEADDR`.
fn ports_in_use() -> BTreeSet<u16> {
    let tables: String =
        ["/proc/net/tcp", "/proc/net/tcp6"].iter().flat_map(fs::read_to_string).collect();
    let ports = tables.lines().filter_map(|line| line.split_whitespace().nth(1)?.split_once(':'));
    ports.flat_map(|(_, port)| u16::from_str_radix(port, 16)).collect()
}
