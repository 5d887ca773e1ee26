//! The last steps before the start of a node that shares its process with the core.

use std::{fs, io};

use donjon_beam_launch::{Launch, inetrc};
use donjon_core::enclave;

use crate::libc::{expect_udp_sockets, refusals};

/// Logs what the workload will not get, and writes its resolver's settings.
pub fn prepare(launch: &Launch) -> io::Result<()> {
    launch.notices.iter().for_each(|notice| refusals::log(notice));
    expect_udp_sockets(launch.udp_at_boot);
    let resolver = enclave().resolver();
    fs::write(inetrc::FALLBACK, inetrc::text(resolver, ""))?;
    fs::write(inetrc::PATH, inetrc::text(resolver, &launch.inetrc))
}
