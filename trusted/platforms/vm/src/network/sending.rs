//! Keeps the VM up until its kernel has sent what programs left in their sockets.

use std::time::Duration;

use crate::await_device;

const PATIENCE: Duration = Duration::from_secs(5);
/// The hypervisor acknowledges bytes before it has passed them on.
const HYPERVISOR_LAG: Duration = Duration::from_millis(100);

pub fn await_acknowledgements() {
    let read = |table| std::fs::read_to_string(table).unwrap_or_default();
    let is_done = || !["/proc/net/tcp", "/proc/net/tcp6"].map(read).iter().any(|it| has_unsent(it));
    await_device(PATIENCE, || is_done().then_some(()));
    std::thread::sleep(HYPERVISOR_LAG);
}

/// The fifth column is the length of the send queue, a colon, and that of the receive queue.
fn has_unsent(table: &str) -> bool {
    let mut queues = table.lines().skip(1).filter_map(|row| row.split_whitespace().nth(4));
    queues.any(|it| !it.starts_with("00000000:"))
}
