//! What the launcher does with sockets for an enclave, within that enclave's measured limits.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::OwnedFd;

use donjon_protocol::identity::Limits;
use donjon_protocol::network::Transport;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::Egress;

fn permit(is_allowed: bool) -> io::Result<()> {
    if is_allowed { Ok(()) } else { Err(Errno::ACCESS.into()) }
}

pub fn check_bind(limits: &Limits, address: SocketAddr) -> io::Result<()> {
    permit(limits.listen.contains(&address.port()))
}

/// For a VM, whose own rules may be a stranger's.
pub fn check_publish(limits: &Limits, transport: Transport, address: SocketAddr) -> io::Result<()> {
    permit(limits.listen_rules().any(|rule| rule.contains(transport, address.port())))
}

pub fn listen(limits: &Limits, socket: OwnedFd, backlog: i32) -> io::Result<()> {
    let socket = TcpListener::from(socket);
    permit(limits.listen.contains(&socket.local_addr()?.port()))?;
    Ok(net::listen(&socket, backlog)?)
}

/// The enclave could disconnect the socket, but Landlock keeps it from connecting again.
pub fn connect(
    limits: &Limits,
    egress: &Egress,
    socket: OwnedFd,
    to: SocketAddr,
) -> io::Result<()> {
    permit(limits.connect.contains(&to.port()) && egress.allows(to))?;
    Ok(net::connect(socket, &egress.guest_network().map_or(to, |it| it.route(to)))?)
}

/// The socket is connected before it is handed over, since a connected UNIX socket cannot be
/// connected elsewhere.
pub fn dial(limits: &Limits, path: &str) -> io::Result<OwnedFd> {
    permit(limits.sockets.contains(path))?;
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    net::connect(&socket, &SocketAddrUnix::new(path)?)?;
    Ok(socket)
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use super::*;

    #[test]
    fn only_a_measured_socket_is_dialled() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| format!("{}/{name}", folder.path().display());
        let _listeners = ["app", "app2"].map(|name| UnixListener::bind(path(name)).unwrap());
        let limits = Limits { sockets: [path("app")].into(), ..Limits::default() };
        for name in ["app2", "app/../app2", "app\0"] {
            let error = dial(&limits, &path(name)).unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::PermissionDenied);
        }
        let socket = dial(&limits, &path("app")).unwrap();
        let elsewhere = SocketAddrUnix::new(path("app2")).unwrap();
        assert_eq!(net::connect(&socket, &elsewhere), Err(Errno::ISCONN));
    }

    #[test]
    fn only_a_measured_port_is_bound() {
        let limits = Limits { listen: [80].into(), ..Limits::default() };
        let at = |port| SocketAddr::from(([127, 0, 0, 1], port));
        assert_eq!(
            check_bind(&limits, at(81)).unwrap_err().kind(),
            io::ErrorKind::PermissionDenied
        );
        check_bind(&limits, at(80)).unwrap();
        check_publish(&limits, Transport::Tcp, at(80)).unwrap();
        check_publish(&limits, Transport::Tcp, at(81)).unwrap_err();
        check_publish(&limits, Transport::Udp, at(80)).unwrap_err();
    }
}
