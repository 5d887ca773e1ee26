//! When the launcher's sandbox refuses a socket call, logs the option that would allow it.

use std::ffi::c_int;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use donjon_c_library::{bytes, fail, stand_in};
use libc::{AF_INET, AF_INET6, SOCK_CLOEXEC, SOCK_DGRAM, SOCK_NONBLOCK};
use libc::{sockaddr, socklen_t};

use super::refusals;

const NO_CHOSEN_PORT: &str =
    "bind to port 0 refused: on sgx only the ports of --allow-listen can be bound";
const NO_UDP: &str =
    "UDP refused: there is none on sgx, not even for inet:gethostname and inet:getifaddrs";

/// How many more UDP sockets OTP will try to open by itself. Their refusal is not logged.
static UNASKED_UDP: AtomicUsize = AtomicUsize::new(0);

pub fn expect_udp_sockets(count: usize) {
    UNASKED_UDP.store(count, Relaxed);
}

stand_in! {
    fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int => |real| {
        // SAFETY: `socket` takes no pointer, and the kernel checks the three numbers.
        let result = unsafe { real(domain, kind, protocol) };
        explained(result, || {
            let is_udp = matches!(domain, AF_INET | AF_INET6)
                && kind & !(SOCK_CLOEXEC | SOCK_NONBLOCK) == SOCK_DGRAM;
            let is_unasked = || UNASKED_UDP.fetch_update(Relaxed, Relaxed, |n| n.checked_sub(1));
            (is_udp && is_unasked().is_err()).then(|| NO_UDP.into())
        })
    }
}

stand_in! {
    fn bind(socket: c_int, address: *const sockaddr, size: socklen_t) -> c_int => |real| {
        // SAFETY: the caller of `bind` lends `size` bytes at `address`.
        let result = unsafe { real(socket, address, size) };
        explained(result, || {
            // SAFETY: the caller's address stays valid until `bind` returns, and is only read.
            let address = parse(unsafe { bytes(address.cast(), size as usize) })?;
            let allowed = &donjon_core::global().identity.limits.listen;
            Some(match address.port() {
                0 => NO_CHOSEN_PORT.into(),
                port if allowed.contains(&port) => format!("the host refused port {port}"),
                port => format!("listen on port {port} refused; add --allow-listen {port}"),
            })
        })
    }
}

stand_in! {
    fn connect(socket: c_int, address: *const sockaddr, size: socklen_t) -> c_int => |real| {
        // SAFETY: the caller of `connect` lends `size` bytes at `address`.
        let result = unsafe { real(socket, address, size) };
        explained(result, || {
            // SAFETY: the caller's address stays valid until `connect` returns, and is only read.
            let address = parse(unsafe { bytes(address.cast(), size as usize) })?;
            Some(format!("connect to {address} refused; add --allow-connect {}", address.port()))
        })
    }
}

/// Passes on the result of a call, and logs the explanation if the call was not permitted.
fn explained(result: c_int, explain: impl FnOnce() -> Option<String>) -> c_int {
    let (-1, Some(errno @ (libc::EACCES | libc::EPERM))) =
        (result, io::Error::last_os_error().raw_os_error())
    else {
        return result;
    };
    if let Some(refusal) = donjon_core::started().and_then(|_| explain()) {
        refusals::log(&refusal);
    }
    fail(errno)
}

/// Reads a `sockaddr_in` or a `sockaddr_in6`.
fn parse(address: &[u8]) -> Option<SocketAddr> {
    let (family, rest) = address.split_first_chunk()?;
    let (port, rest) = rest.split_first_chunk()?;
    let host = match u16::from_ne_bytes(*family).into() {
        AF_INET => IpAddr::from(*rest.first_chunk::<4>()?),
        AF_INET6 => IpAddr::from(*rest.get(4..)?.first_chunk::<16>()?),
        _ => return None,
    };
    Some(SocketAddr::new(host, u16::from_be_bytes(*port)))
}
