//! Which hypervisor the kernel took itself to be under.
//!
//! The host says that, and no measurement covers it. A kernel that believes in Hyper-V also
//! believes the host about which of its memory is private.

/// The kernel's own log says what it has acted on, whereas the host could answer CPUID otherwise by
/// now. `log` is as `/dev/kmsg` gives it. No text of the host's can begin a line there.
pub fn shows_kvm(log: &str) -> bool {
    let records = log.lines().filter(|line| !line.starts_with(' '));
    records.filter_map(|it| it.split_once(';')).any(|(_, text)| text == "Hypervisor detected: KVM")
}
