//! Keeps the VM up until its kernel has sent what programs left in their sockets.

use std::time::Duration;

use crate::poll_for;

const PATIENCE: Duration = Duration::from_secs(5);
/// The hypervisor acknowledges bytes before it has passed them on.
const HYPERVISOR_LAG: Duration = Duration::from_millis(100);

pub fn await_acknowledgements() {
    let read = |table| std::fs::read_to_string(table).unwrap_or_default();
    let is_done = || !["/proc/net/tcp", "/proc/net/tcp6"].map(read).iter().any(|it| has_unsent(it));
    poll_for(PATIENCE, || is_done().then_some(()));
    std::thread::sleep(HYPERVISOR_LAG);
}

/// The fifth column is the length of the send queue, a colon, and that of the receive queue.
fn has_unsent(table: &str) -> bool {
    let mut queues = table.lines().skip(1).filter_map(|row| row.split_whitespace().nth(4));
    queues.any(|it| !it.starts_with("00000000:"))
}

#[cfg(test)]
#[test]
fn only_a_send_queue_counts_as_unsent() {
    let table = |queues| {
        format!(
            "  sl  local_address rem_address   st tx_queue rx_queue tr tm->when\n\
             0: 0F02000A:9C40 0202000A:1B58 04 {queues} 01:00000014\n"
        )
    };
    assert!(has_unsent(&table("00001000:00000000")));
    assert!(!has_unsent(&table("00000000:00001000")));
    assert!(!has_unsent(""));
}
