//! Answers what one enclave asks. The enclave may be a stranger's hostile program.

use std::io::{self, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use donjon_channel::descriptor;
use donjon_protocol::control::{Ask, MAX_CONTROL_MESSAGE, Phase, Reply};
use donjon_protocol::encoding::{frame, read_frame};
use donjon_protocol::evidence::{Evidence, SimulatedReport};
use donjon_protocol::identity::Identity;
use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::net::RecvFlags;

use super::{HostKey, Vault};

pub struct Service {
    pub identity: Identity,
    /// `None` on hardware, where the launcher vouches for nothing.
    pub key: Option<Arc<HostKey>>,
    pub vault: Option<Arc<Mutex<Vault>>>,
    pub resolver: Option<u16>,
    pub phase: Arc<Mutex<Phase>>,
}

impl Service {
    /// Returns when the enclave has gone, or has said something that makes no sense.
    pub fn serve(&self, socket: OwnedFd) {
        let mut link =
            BufReader::with_capacity(64 << 10, Link { socket: socket.into(), attached: None });
        while let Ok(ask) = read_frame(&mut link, MAX_CONTROL_MESSAGE) {
            let reply = self.answer(ask, link.get_mut().attached.take()).unwrap_or_else(|error| {
                Reply::Failed { errno: error.raw_os_error().unwrap_or(libc::EIO) }
            });
            if link.get_mut().socket.write_all(&frame(&reply)).is_err() {
                break;
            }
        }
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
                rustix::net::listen(&socket, backlog).map(|()| Reply::Done)?
            }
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
