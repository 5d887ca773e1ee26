//! The C library's resolver. Rust's standard library hides why a lookup failed, and can look up
//! nothing but addresses.

use std::ffi::{CString, c_int};
use std::net::{IpAddr, SocketAddr};
use std::ptr;

use rustix::net::SocketAddrAny;
use simple_dns::RCODE;

unsafe extern "C" {
    fn res_send(query: *const u8, length: c_int, answer: *mut u8, room: c_int) -> c_int;
}

/// From wherever the host looks: its hosts file, its search domains and its name servers.
pub fn addresses_of(name: &str) -> Result<Vec<IpAddr>, RCODE> {
    let name = CString::new(name).map_err(|_| RCODE::NameError)?;
    // SAFETY: the structure holds only integers and pointers, for which zero is valid.
    let hints = libc::addrinfo { ai_socktype: libc::SOCK_STREAM, ..unsafe { std::mem::zeroed() } };
    let mut list = ptr::null_mut();
    // SAFETY: the name is a C string, and the other pointers are live or may be null.
    match unsafe { libc::getaddrinfo(name.as_ptr(), ptr::null(), &hints, &mut list) } {
        0 => {}
        libc::EAI_NODATA => return Ok(Vec::new()),
        libc::EAI_NONAME => return Err(RCODE::NameError),
        _ => return Err(RCODE::ServerFailure),
    }
    let (mut addresses, mut next) = (Vec::new(), list);
    // SAFETY: each link of the list is null or points to an entry, until the list is freed.
    while let Some(entry) = unsafe { next.as_ref() } {
        // SAFETY: an entry points to a socket address of the length that it states.
        let address = unsafe { SocketAddrAny::read(entry.ai_addr.cast(), entry.ai_addrlen) };
        addresses.extend(SocketAddr::try_from(address).map(|it| it.ip().to_canonical()));
        next = entry.ai_next;
    }
    // SAFETY: the list came from `getaddrinfo`, and nothing refers to it any more.
    unsafe { libc::freeaddrinfo(list) };
    Ok(addresses)
}

/// Sends a message to the name servers of the host's `resolv.conf`.
pub fn ask_name_servers(query: &[u8]) -> Option<Vec<u8>> {
    let mut answer = vec![0; u16::MAX.into()];
    let (length, room) = (query.len().try_into().ok()?, u16::MAX.into());
    // SAFETY: both buffers have the lengths that are given. Each thread has a resolver of its own.
    let length = unsafe { res_send(query.as_ptr(), length, answer.as_mut_ptr(), room) };
    answer.truncate(length.try_into().ok()?);
    Some(answer)
}
