//! Answers what one enclave asks. The enclave may be a stranger's hostile program.

use std::io::{self, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use donjon_channel::descriptor;
use donjon_protocol::control::{Ask, MAX_CONTROL_MESSAGE, Phase, Reply, SHUTDOWN_GRACE};
use donjon_protocol::encoding::{frame, read_frame};
use donjon_protocol::evidence::{Evidence, SimulatedReport};
use donjon_protocol::identity::Identity;
use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::net::RecvFlags;

use super::peers::PeerDialer;
use super::{Egress, HostKey, Instance, SealedFolder, sockets};
use crate::sandbox::Sandbox;

pub struct ControlServer {
    pub identity: Identity,
    /// `None` on hardware, where the launcher vouches for nothing.
    pub key: Option<Arc<HostKey>>,
    pub sealed: Option<Arc<Mutex<SealedFolder>>>,
    pub lends_files: bool,
    pub peers: PeerDialer,
    pub egress: Egress,
    pub resolver: Option<u16>,
    pub phase: Arc<Mutex<Phase>>,
}

impl ControlServer {
    /// Returns when the enclave has gone, or has said something that makes no sense.
    pub fn serve(&self, socket: OwnedFd, enclave: &Arc<Instance>) {
        let sandbox = enclave.sandbox.as_ref();
        let link = ControlStream {
            socket: socket.into(),
            takes_descriptors: sandbox.is_none(),
            attached: None,
        };
        let mut link = BufReader::with_capacity(64 << 10, link);
        let handed = |it: Option<OwnedFd>| Ok((Reply::Done, Some(it.ok_or(Errno::NOENT)?)));
        let mut deadline = None;
        while let Ok(ask) = read_frame(&mut link, MAX_CONTROL_MESSAGE) {
            let ControlStream { socket, attached, .. } = link.get_mut();
            let answered = match (ask, attached.take()) {
                (Ask::Dial(path), _) => {
                    sockets::dial(&self.identity.limits, &path).map(|it| (Reply::Done, Some(it)))
                }
                (Ask::Peer { roster, member, ticket }, _) => {
                    self.peers.dial(enclave, &roster, member, ticket).map(|()| (Reply::Done, None))
                }
                (Ask::Sandbox, _) => handed(sandbox.and_then(Sandbox::take_socket)),
                (Ask::Volume, _) => handed(sandbox.and_then(Sandbox::take_volume)),
                (Ask::Lend { file }, _) => self.lend(&file).and_then(|it| handed(Some(it))),
                (Ask::Workload(pid), _) if sandbox.is_some() => {
                    enclave.note_workload(pid);
                    Ok((Reply::Done, None))
                }
                (Ask::Route(traffic), _) => {
                    sandbox.map(|it| it.route(traffic)).transpose().and_then(handed)
                }
                (Ask::Noted, _) => {
                    enclave.release_contact();
                    Ok((Reply::Done, None))
                }
                (Ask::Exiting, _) => {
                    let enclave = enclave.clone();
                    let end = move || enclave.kill_after(SHUTDOWN_GRACE);
                    deadline.get_or_insert_with(|| crate::spawn("deadline", end));
                    Ok((Reply::Done, None))
                }
                (Ask::Unsaved(fault), _) => {
                    enclave.note_unsaved(&fault);
                    Ok((Reply::Done, None))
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

    fn lend(&self, file: &str) -> io::Result<OwnedFd> {
        self.sealed.as_ref().filter(|_| self.lends_files).ok_or(Errno::PERM)?.lock().lend(file)
    }

    fn answer(&self, ask: Ask, attached: Option<OwnedFd>) -> io::Result<Reply> {
        let limits = &self.identity.limits;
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
                sockets::listen(limits, attached.ok_or(Errno::BADF)?, backlog)
                    .map(|()| Reply::Done)?
            }
            Ask::Bind(address) => sockets::bind(limits, attached.ok_or(Errno::BADF)?, address)
                .map(|()| Reply::Done)?,
            Ask::Connect(address) => {
                sockets::connect(limits, &self.egress, attached.ok_or(Errno::BADF)?, address)
                    .map(|()| Reply::Done)?
            }
            Ask::Report(phase) => {
                *self.phase.lock() = phase;
                Reply::Done
            }
            about_files => self.sealed.as_ref().ok_or(Errno::ROFS)?.lock().serve(about_files)?,
        })
    }
}

struct ControlStream {
    /// Any stream socket.
    socket: TcpStream,
    /// False for a core that serves a mount. Such a core could send a file from that mount, and
    /// closing the file would block until the core answered.
    takes_descriptors: bool,
    attached: Option<OwnedFd>,
}

impl Read for ControlStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if !self.takes_descriptors {
            return self.socket.read(buffer);
        }
        Ok(descriptor::receive(&self.socket, buffer, &mut self.attached, RecvFlags::empty())?)
    }
}
