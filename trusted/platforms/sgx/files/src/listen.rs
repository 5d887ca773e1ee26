//! `listen`, which is refused unless the port is one that was measured.

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::net::TcpListener;
use std::os::fd::FromRawFd;

use donjon_c_library::{fail, stand_in};

stand_in! {
    /// Listening on an unbound socket would pick a port that nobody has allowed.
    fn listen(socket: c_int, backlog: c_int) -> c_int => |real| {
        // SAFETY: `listen` takes no pointer, and fails if the descriptor is not a socket.
        let listen = || unsafe { real(socket, backlog) };
        let Some(core) = donjon_core::started() else { return listen() };
        if socket < 0 {
            return fail(libc::EBADF);
        }
        // SAFETY: the descriptor is not -1. It is only asked for its address, and is never closed.
        let listener = ManuallyDrop::new(unsafe { TcpListener::from_raw_fd(socket) });
        let allowed = &core.identity.limits.listen;
        if !listener.local_addr().is_ok_and(|address| allowed.contains(&address.port())) {
            return fail(libc::EACCES);
        }
        listen()
    }
}
