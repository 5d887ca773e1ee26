//! Which hypervisor the kernel took itself to be under.
//!
//! The host says that, and no measurement covers it. A kernel that believes in Hyper-V also
//! believes the host about which of its memory is private.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;

/// The kernel's own log says what it has acted on. The host could answer CPUID otherwise by now.
pub(super) fn kernel_log() -> io::Result<String> {
    let mut log = File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg")?;
    let (mut text, mut record) = (String::new(), [0; 8192]);
    while let Ok(length @ 1..) = log.read(&mut record) {
        text += &String::from_utf8_lossy(&record[..length]);
    }
    Ok(text)
}

/// `log` is as `/dev/kmsg` gives it. No text of the host's can begin a line there.
pub fn shows_kvm(log: &str) -> bool {
    let records = log.lines().filter(|line| !line.starts_with(' '));
    records.filter_map(|it| it.split_once(';')).any(|(_, text)| text == "Hypervisor detected: KVM")
}
