//! The enclave's end of the link to its launcher. The launcher is not trusted, so its answers are
//! input.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use donjon_channel::descriptor;
use donjon_protocol::control::{Ask, DialBack, MAX_CONTROL_MESSAGE, Notice, Reply};
use donjon_protocol::encoding::{frame, frame_in_pieces, read_frame};
use donjon_protocol::fault::Fault;
use parking_lot::Mutex;
use rustix::net::RecvFlags;

const MAX_BORROWED: usize = 512;

/// Asks the launcher one thing at a time.
pub struct LauncherLink {
    link: Mutex<BufReader<TcpStream>>,
    /// Files of the sealed folder that the launcher has lent. `None` until borrowing starts, and
    /// once the launcher has refused to lend.
    borrowed: Mutex<Option<BTreeMap<String, Arc<File>>>>,
}

impl LauncherLink {
    /// `socket` may be any stream socket.
    pub fn over(socket: OwnedFd) -> Self {
        Self { link: Mutex::new(BufReader::new(socket.into())), borrowed: Mutex::default() }
    }

    pub fn ask(&self, ask: &Ask) -> io::Result<Reply> {
        let mut link = self.link.lock();
        frame_in_pieces(ask, |piece| link.get_mut().write_all(piece))?;
        receive(&mut *link)
    }

    pub(crate) fn ask_about(&self, socket: BorrowedFd, ask: &Ask) -> io::Result<Reply> {
        let mut link = self.link.lock();
        descriptor::send(link.get_ref(), &frame(ask), Some(socket))?;
        receive(&mut *link)
    }

    pub fn ask_for_socket(&self, ask: &Ask) -> io::Result<OwnedFd> {
        let mut link = self.link.lock();
        link.get_mut().write_all(&frame(ask))?;
        let mut reply = WithSocket { link: link.get_ref(), socket: None };
        receive(BufReader::with_capacity(64, &mut reply))?;
        reply.socket.ok_or(rustix::io::Errno::MFILE.into())
    }

    /// Call this only in an enclave that can take descriptors, and whose workload cannot reach
    /// them.
    pub fn start_borrowing(&self) {
        self.borrowed.lock().get_or_insert_default();
    }

    /// A file that can be read and written without a round trip to the launcher. On `None`, ask the
    /// launcher for each read and write.
    pub fn borrowed_file(&self, name: &str) -> Option<Arc<File>> {
        if let Some(file) = self.borrowed.lock().as_ref()?.get(name) {
            return Some(file.clone());
        }
        let lent = self.ask_for_socket(&Ask::Lend { file: name.into() });
        let mut borrowed = self.borrowed.lock();
        borrowed.take_if(|_| {
            lent.as_ref().is_err_and(|it| it.kind() == io::ErrorKind::PermissionDenied)
        });
        let (files, file) = (borrowed.as_mut()?, Arc::new(File::from(lent.ok()?)));
        if files.len() >= MAX_BORROWED {
            // Names are random, so dropping the next one in order drops a file at random.
            let next = files.range(name.to_owned()..).next().map(|(name, _)| name.clone());
            drop(next.and_then(|next| files.remove(&next)).or_else(|| Some(files.pop_first()?.1)));
        }
        files.insert(name.into(), file.clone());
        Some(file)
    }

    /// Call this before removing the file, since an open file keeps its space.
    pub fn return_file(&self, name: &str) {
        self.borrowed.lock().iter_mut().for_each(|files| _ = files.remove(name));
    }
}

/// Reads a reply, and keeps the descriptor that comes with it.
struct WithSocket<'a> {
    link: &'a TcpStream,
    socket: Option<OwnedFd>,
}

impl Read for WithSocket<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(descriptor::receive(self.link, buffer, &mut self.socket, RecvFlags::empty())?)
    }
}

fn receive(link: impl Read) -> io::Result<Reply> {
    match read_frame(link, MAX_CONTROL_MESSAGE)? {
        Reply::Failed { errno } => Err(io::Error::from_raw_os_error(errno.clamp(1, 133))),
        reply => Ok(reply),
    }
}

/// A [`Notice`], with the socket that it announced.
pub enum LauncherEvent {
    Connection(OwnedFd),
    Dialled(OwnedFd, u64),
    Stop,
    Abort(Fault),
    Refused(String),
    Exceeded(Fault),
    Contact,
}

/// The stream on which the launcher sends notices.
pub struct Notices {
    source: OwnedFd,
    /// Where the host's loopback is reached. `None` if connections come as descriptors.
    launcher: Option<Ipv4Addr>,
    descriptor: Option<OwnedFd>,
    /// Whether the launcher wants no workload booted.
    pub is_core_alone: bool,
}

impl Notices {
    /// Takes over the standard input that the launcher set up.
    pub fn open(takes_descriptors: bool) -> io::Result<(Self, LauncherLink)> {
        let source = rustix::io::fcntl_dupfd_cloexec(rustix::stdio::stdin(), 3)?;
        Self::over(source, (!takes_descriptors).then_some(Ipv4Addr::LOCALHOST))
    }

    /// Without the `launcher`'s address, `source` must be a UNIX socket.
    pub fn over(source: OwnedFd, launcher: Option<Ipv4Addr>) -> io::Result<(Self, LauncherLink)> {
        let mut notices = Self { source, launcher, descriptor: None, is_core_alone: false };
        match notices.receive()? {
            LauncherEvent::Connection(socket) => Ok((notices, LauncherLink::over(socket))),
            _ => Err(io::ErrorKind::ConnectionAborted.into()),
        }
    }

    /// Fails once the launcher is gone.
    pub fn receive(&mut self) -> io::Result<LauncherEvent> {
        loop {
            let (dial_back, ticket) = match read_frame(&mut *self, 4096)? {
                Notice::Stop => return Ok(LauncherEvent::Stop),
                Notice::Abort(fault) => return Ok(LauncherEvent::Abort(fault)),
                Notice::Refused(line) => return Ok(LauncherEvent::Refused(line)),
                Notice::Exceeded(fault) => return Ok(LauncherEvent::Exceeded(fault)),
                Notice::Contact => return Ok(LauncherEvent::Contact),
                Notice::CoreAlone => {
                    self.is_core_alone = true;
                    continue;
                }
                Notice::Connection(dial_back) => (dial_back, None),
                Notice::Dialled(dial_back, ticket) => (dial_back, Some(ticket)),
            };
            let socket = match dial_back.zip(self.launcher) {
                None => self.descriptor.take(),
                Some((dial_back, launcher)) => dial(launcher, &dial_back).ok(),
            };
            // Running out of descriptors costs that one connection.
            if let Some(socket) = socket {
                return Ok(match ticket {
                    None => LauncherEvent::Connection(socket),
                    Some(ticket) => LauncherEvent::Dialled(socket, ticket),
                });
            }
        }
    }
}

fn dial(launcher: Ipv4Addr, DialBack { port, ticket }: &DialBack) -> io::Result<OwnedFd> {
    let mut socket = TcpStream::connect((launcher, *port))?;
    socket.set_nodelay(true)?;
    socket.write_all(&ticket.0)?;
    Ok(socket.into())
}

impl Read for Notices {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.launcher.is_some() {
            return Ok(rustix::io::read(&self.source, buffer)?);
        }
        Ok(descriptor::receive(&self.source, buffer, &mut self.descriptor, RecvFlags::empty())?)
    }
}
