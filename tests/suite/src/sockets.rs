//! Helpers for tests that open many connections.

use std::io::{self, Read};
use std::net::TcpStream;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Raises the limit for this process, and for those that it starts.
pub fn allow_many_descriptors() {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
}

pub fn is_open(mut socket: &TcpStream) -> bool {
    socket.set_nonblocking(true).unwrap();
    socket.read_to_end(&mut Vec::new()).is_err_and(|it| it.kind() == io::ErrorKind::WouldBlock)
}
