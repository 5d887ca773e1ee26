//! Answers what one enclave asks. The enclave may be a stranger's hostile program.

use std::io::{self, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use donjon_channel::descriptor;
use donjon_protocol::control::{Ask, MAX_CONTROL_MESSAGE, Phase, Reply};
use donjon_protocol::encoding::{frame, read_frame};
use donjon_protocol::evidence::{Evidence, SimulatedReport};
use donjon_protocol::identity::Identity;
use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SocketAddrUnix, SocketFlags, SocketType};

use super::peers::Peers;
use super::{HostKey, Instance, Vault};

pub struct Service {
    pub identity: Identity,
    /// `None` on hardware, where the launcher vouches for nothing.
    pub key: Option<Arc<HostKey>>,
    pub vault: Option<Arc<Mutex<Vault>>>,
    pub peers: Peers,
    pub resolver: Option<u16>,
    pub phase: Arc<Mutex<Phase>>,
}

impl Service {
    /// Returns when the enclave has gone, or has said something that makes no sense.
    pub fn serve(&self, socket: OwnedFd, enclave: &Arc<Instance>) {
        let mut link =
            BufReader::with_capacity(64 << 10, Link { socket: socket.into(), attached: None });
        while let Ok(ask) = read_frame(&mut link, MAX_CONTROL_MESSAGE) {
            let Link { socket, attached } = link.get_mut();
            let answered = match (ask, attached.take()) {
                (Ask::Dial(path), _) => self.dial(&path).map(|it| (Reply::Done, Some(it))),
                (Ask::Peer { roster, member, ticket }, _) => {
                    self.peers.dial(enclave, &roster, member, ticket).map(|()| (Reply::Done, None))
                }
                (ask, attached) => self.answer(ask, attached).map(|reply| (reply, None)),
            };
            let sent = match answered {
                Ok((reply, None)) => socket.write_all(&frame(&reply)),
                Ok((reply, Some(dialled))) => {
                    let sent = descriptor::send(&*socket, &frame(&reply), Some(dialled.as_fd()));
                    sent.map(drop).map_err(Into::into)
                }
                Err(error) => {
                    let errno = error.raw_os_error().unwrap_or(libc::EIO);
                    socket.write_all(&frame(&Reply::Failed { errno }))
                }
            };
            if sent.is_err() {
                break;
            }
        }
    }

    /// Only a socket that is connected is handed over, for that cannot be aimed elsewhere.
    fn dial(&self, path: &str) -> io::Result<OwnedFd> {
        if !self.identity.limits.sockets.contains(path) {
            return Err(Errno::ACCESS.into());
        }
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        net::connect(&socket, &SocketAddrUnix::new(path)?)?;
        Ok(socket)
    }

    fn answer(&self, ask: Ask, attached: Option<OwnedFd>) -> io::Result<Reply> {
        let key = || self.key.as_ref().ok_or(Errno::PERM);
        Ok(match ask {
            Ask::Evidence(report_data) => {
                let report = SimulatedReport { measurement: self.identity.digest(), report_data };
                let signing = key()?.signing();
                Reply::Evidence(Evidence::Simulated {
                    host: signing.public_key(),
                    report: signing.sign(&report),
                })
            }
            Ask::SealingKey => {
                Reply::Key(key()?.0.derive("donjon simulated sealing 1", &self.identity.digest()))
            }
            Ask::Resolver => Reply::Port(self.resolver),
            Ask::Listen { backlog } => {
                let socket = TcpListener::from(attached.ok_or(Errno::BADF)?);
                if !self.identity.limits.listen.contains(&socket.local_addr()?.port()) {
                    return Err(Errno::ACCESS.into());
                }
                net::listen(&socket, backlog).map(|()| Reply::Done)?
            }
            Ask::Bind(address) if self.identity.limits.listen.contains(&address.port()) => {
                net::bind(attached.ok_or(Errno::BADF)?, &address).map(|()| Reply::Done)?
            }
            Ask::Bind(_) => return Err(Errno::ACCESS.into()),
            Ask::Report(phase) => {
                *self.phase.lock() = phase;
                Reply::Done
            }
            about_files => self.vault.as_ref().ok_or(Errno::ROFS)?.lock().serve(about_files)?,
        })
    }
}

struct Link {
    /// Any stream socket.
    socket: TcpStream,
    attached: Option<OwnedFd>,
}

impl Read for Link {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(descriptor::receive(&self.socket, buffer, &mut self.attached, RecvFlags::empty())?)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::{UnixListener, UnixStream};

    use donjon_protocol::crypto::Secret;
    use donjon_protocol::identity::{Kind, Limits, Platform, Unlock};

    use super::*;

    /// Plays a bundle that asks for whatever it likes.
    fn ask(limits: &Limits, ask: &Ask, socket: Option<&OwnedFd>) -> (Reply, Option<OwnedFd>) {
        let identity = Identity {
            kind: Kind::Tls,
            platform: Platform::Process,
            owner: Secret::random().public_key(),
            name: None,
            tree: Default::default(),
            runtime: String::new(),
            limits: limits.clone(),
            pin: None,
            unlock: Unlock::Platform,
        };
        let phase = Arc::new(Phase::Running.into());
        let service = Service { identity, key: None, vault: None, resolver: None, phase };
        let (ours, theirs) = UnixStream::pair().unwrap();
        descriptor::send(&ours, &frame(ask), socket.map(AsFd::as_fd)).unwrap();
        ours.shutdown(std::net::Shutdown::Write).unwrap();
        service.serve(theirs.into());
        let mut link = Link { socket: OwnedFd::from(ours).into(), attached: None };
        (read_frame(&mut link, 64).unwrap(), link.attached)
    }

    #[test]
    fn only_a_measured_socket_is_dialled() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| format!("{}/{name}", folder.path().display());
        let _listeners = ["app", "app2"].map(|name| UnixListener::bind(path(name)).unwrap());
        let limits = Limits { sockets: [path("app")].into(), ..Limits::default() };
        for name in ["app2", "app/../app2", "app\0"] {
            let refused = ask(&limits, &Ask::Dial(path(name)), None);
            assert!(matches!(refused, (Reply::Failed { errno: libc::EACCES }, None)));
        }
        let socket = ask(&limits, &Ask::Dial(path("app")), None).1.unwrap();
        let elsewhere = SocketAddrUnix::new(path("app2")).unwrap();
        assert_eq!(net::connect(&socket, &elsewhere), Err(Errno::ISCONN));
    }

    #[test]
    fn only_a_measured_port_is_bound() {
        let socket = net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
        let bind = Ask::Bind(([127, 0, 0, 1], 0).into());
        let [other, same] = [1, 0].map(|it| Limits { listen: [it].into(), ..Limits::default() });
        assert!(matches!(
            ask(&other, &bind, Some(&socket)).0,
            Reply::Failed { errno: libc::EACCES }
        ));
        assert!(matches!(ask(&same, &bind, Some(&socket)).0, Reply::Done));
    }
}
