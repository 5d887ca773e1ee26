//! `listen`, which is refused unless the port is one that was measured.

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::net::TcpListener;
use std::os::fd::FromRawFd;

use crate::fail;

stand_in! {
    /// Listening on an unbound socket would pick a port that nobody has allowed.
    fn listen(socket: c_int, backlog: c_int) -> c_int => |real| {
        let Some(enclave) = donjon_core::started() else { return real(socket, backlog) };
        if socket < 0 {
            return fail(libc::EBADF);
        }
        let listener = ManuallyDrop::new(TcpListener::from_raw_fd(socket));
        let allowed = &enclave.identity.limits.listen;
        if !listener.local_addr().is_ok_and(|address| allowed.contains(&address.port())) {
            return fail(libc::EACCES);
        }
        real(socket, backlog)
    }
}
