//! SEV-SNP's sealing key, which the secure processor derives for the guest.
//!
//! The layouts are those of Linux's `sev-guest.h`, and of MSG_KEY_REQ and MSG_KEY_RSP in AMD's
//! SEV-SNP firmware specification.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use donjon_protocol::crypto::Secret;
use donjon_protocol::evidence::CpuSvn;
use rustix::io::Errno;
use zeroize::Zeroizing;

const SNP_GET_DERIVED_KEY: libc::Ioctl = 0xc020_5301;
/// KEY_SEL. By default a cloud's VLEK would be used, which all its machines share.
const FROM_VCEK: u8 = 1 << 1;
/// The bits of GUEST_FIELD_SELECT. Without the policy, a launch in debug mode would get the key too.
const GUEST_POLICY: u64 = 1 << 0;
const MEASUREMENT: u64 = 1 << 3;
const TCB_VERSION: u64 = 1 << 5;
/// Where a report has these.
const COMMITTED_TCB: usize = 0x1e0;
const LAUNCH_TCB: usize = 0x1f0;

/// The newest TCB version for which this guest can get a key, by one of its own reports. The host
/// can go back to the committed version, and can get no key of a later one there.
pub fn sealing_version(report: &[u8]) -> Option<CpuSvn> {
    let version_at = |offset: usize| {
        let mut version = CpuSvn([0; 16]);
        version.0[..8].copy_from_slice(report.get(offset..offset + 8)?);
        Some(version)
    };
    Some(version_at(COMMITTED_TCB)?.lowest(version_at(LAUNCH_TCB)?))
}

/// Asks for a key for VMPL 0.
pub fn key_request(version: CpuSvn) -> [u8; 32] {
    let mut request = [0; 32];
    request[0] = FROM_VCEK;
    request[8..16].copy_from_slice(&(GUEST_POLICY | MEASUREMENT | TCB_VERSION).to_le_bytes());
    request[24..].copy_from_slice(&version.0[..8]);
    request
}

/// The driver reports success even if the firmware has refused, and the key is then all zeros.
pub fn key_in_response(response: &[u8; 64]) -> Option<Secret> {
    let (status, key) = (&response[..4], &response[32..]);
    let is_granted = status == [0; 4] && key != [0; 32];
    is_granted.then(|| Secret::derive_from(key, "donjon snp sealing 1", &()))
}

#[allow(unsafe_code)]
pub(super) fn sealing_key(version: CpuSvn) -> io::Result<Secret> {
    // The version comes from the host's disk, and only its first half would be in the key.
    if version.0[8..] != [0; 8] {
        return Err(Errno::INVAL.into());
    }
    let device = File::options().read(true).write(true).open("/dev/sev-guest")?;
    let (request, mut response) = (key_request(version), Zeroizing::new([0; 64]));
    // The message's version, the two addresses, and a place for the firmware's error.
    let mut call = [1, request.as_ptr() as u64, response.as_mut_ptr() as u64, 0];
    // SAFETY: `call` is laid out as `struct snp_guest_request_ioctl`, and both buffers are live and
    // have the sizes that the driver copies.
    if unsafe { libc::ioctl(device.as_raw_fd(), SNP_GET_DERIVED_KEY, &raw mut call) } != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(key_in_response(&response).ok_or(Errno::KEYREJECTED)?)
}
