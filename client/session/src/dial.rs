//! Reaches a host: by its socket here, over TCP, or through `HTTPS_PROXY`.

use std::fmt;
use std::io::{self, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use donjon_protocol::text::Escaped;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, sockopt};

use crate::{Error, Result};

const CONNECT_PATIENCE: Duration = Duration::from_secs(10);
const REPLICA_PATIENCE: Duration = Duration::from_secs(3);
/// Long, because a host may be booting many enclaves or stopping one.
pub const ANSWER_PATIENCE: Duration = Duration::from_secs(600);

#[derive(Clone, Debug)]
pub enum Address {
    /// The folder of an enclave that runs on this machine.
    Local(PathBuf),
    /// A UNIX socket.
    Socket(PathBuf),
    /// `HOST:PORT`
    Remote(String),
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local(_) => f.write_str("the enclave's launcher"),
            Self::Socket(path) => Escaped(&path.to_string_lossy()).fmt(f),
            Self::Remote(address) => Escaped(address).fmt(f),
        }
    }
}

impl Address {
    /// `HOST:PORT`, or the absolute path of a socket.
    pub fn parse(text: &str) -> Self {
        if text.starts_with('/') { Self::Socket(text.into()) } else { Self::Remote(text.into()) }
    }

    pub fn is_on_this_host(&self) -> bool {
        !matches!(self, Self::Remote(_))
    }

    /// The result may be a UNIX socket, which reads and writes alike.
    pub fn dial(&self) -> Result<TcpStream> {
        self.dial_within(CONNECT_PATIENCE, ANSWER_PATIENCE)
    }

    /// For a program that must not hang with a host that has frozen.
    pub(crate) fn dial_until(&self, deadline: Instant) -> Result<TcpStream> {
        let left = deadline.saturating_duration_since(Instant::now());
        self.dial_within(CONNECT_PATIENCE, left.max(REPLICA_PATIENCE))
    }

    /// For a replica's host. The timeouts are short, because another replica can serve instead. If
    /// the host is cut off later, the session soon fails.
    pub(crate) fn dial_replica(&self) -> Result<TcpStream> {
        let (socket, second) =
            (self.dial_within(REPLICA_PATIENCE, REPLICA_PATIENCE)?, Duration::from_secs(1));
        // A UNIX socket has none of these options, and cannot be cut off.
        let _ = sockopt::set_tcp_user_timeout(&socket, REPLICA_PATIENCE.as_millis() as u32)
            .and(sockopt::set_tcp_keepidle(&socket, second))
            .and(sockopt::set_tcp_keepintvl(&socket, second))
            .and(sockopt::set_socket_keepalive(&socket, true));
        Ok(socket)
    }

    fn dial_within(&self, to_connect: Duration, to_answer: Duration) -> Result<TcpStream> {
        let socket = match self {
            Self::Local(folder) => {
                donjon_local_files::with_socket(folder, |it| connect_unix(it, to_answer))
            }
            Self::Socket(path) => connect_unix(path, to_answer),
            Self::Remote(address) => match proxy_for(address) {
                Some(proxy) => tunnel(&proxy, address),
                None => connect(address.as_str(), to_connect),
            },
        };
        let ready =
            socket.and_then(|it: TcpStream| it.set_read_timeout(Some(to_answer)).map(|()| it));
        ready.map_err(|cause| Error::Unreachable { address: self.to_string(), cause })
    }
}

fn connect(address: impl ToSocketAddrs, patience: Duration) -> io::Result<TcpStream> {
    let mut result = Err(io::ErrorKind::NotFound.into());
    for candidate in address.to_socket_addrs()? {
        result = result.or_else(|_| TcpStream::connect_timeout(&candidate, patience));
    }
    result.and_then(|socket| socket.set_nodelay(true).map(|()| socket))
}

/// The standard library's `connect` would wait for ever once a frozen listener's queue is full.
fn connect_unix(path: &Path, patience: Duration) -> io::Result<TcpStream> {
    let (family, flags) = (AddressFamily::UNIX, SocketFlags::CLOEXEC);
    let socket = rustix::net::socket_with(family, SocketType::STREAM, flags, None)?;
    let (socket, address) = (TcpStream::from(socket), SocketAddrUnix::new(path)?);
    socket.set_write_timeout(Some(patience))?;
    match rustix::io::retry_on_intr(|| rustix::net::connect(&socket, &address)) {
        Err(rustix::io::Errno::AGAIN) => return Err(io::ErrorKind::TimedOut.into()),
        connected => connected?,
    }
    socket.set_write_timeout(None).map(|()| socket)
}

fn proxy_for(address: &str) -> Option<String> {
    let variable = |name: &str| {
        [name.to_lowercase(), name.into()]
            .into_iter()
            .flat_map(std::env::var)
            .find(|it| !it.is_empty())
    };
    let host = address.rsplit_once(':')?.0.trim_matches(['[', ']']).to_lowercase();
    let exempt = variable("NO_PROXY").unwrap_or_default().to_lowercase().split(',').any(|entry| {
        let domain = entry.trim().trim_start_matches('.');
        domain == "*"
            || host == domain
            || !domain.is_empty() && host.ends_with(&format!(".{domain}"))
    });
    variable("HTTPS_PROXY").filter(|_| !exempt)
}

fn tunnel(proxy: &str, address: &str) -> io::Result<TcpStream> {
    let proxy = proxy
        .parse::<http::Uri>()
        .ok()
        .filter(|uri| matches!(uri.scheme_str(), None | Some("http")));
    let proxy = proxy.and_then(|uri| uri.into_parts().authority);
    let proxy = proxy.ok_or(io::Error::other("HTTPS_PROXY is not of the form http://HOST:PORT"))?;
    let target: http::uri::Authority = address.parse().map_err(io::Error::other)?;
    let credentials = proxy.as_str().rsplit_once('@').map_or(String::new(), |(user, _)| {
        let user: Vec<u8> = percent_encoding::percent_decode_str(user).collect();
        format!("Proxy-Authorization: Basic {}\r\n", BASE64_STANDARD.encode(user))
    });
    let mut socket =
        connect(format!("{}:{}", proxy.host(), proxy.port_u16().unwrap_or(80)), CONNECT_PATIENCE)
            .map_err(|error| io::Error::other(format!("HTTPS_PROXY does not answer: {error}")))?;
    socket.set_read_timeout(Some(3 * CONNECT_PATIENCE))?;
    socket.write_all(
        format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{credentials}\r\n").as_bytes(),
    )?;

    // Read one byte at a time, so as not to consume any of the tunnelled data.
    let (mut head, mut byte) = (Vec::new(), [0]);
    while !head.ends_with(b"\r\n\r\n") && head.len() < 16 << 10 {
        socket.read_exact(&mut byte)?;
        head.extend(byte);
    }
    let head = String::from_utf8_lossy(&head);
    match head.lines().next().unwrap_or_default() {
        status if status.split(' ').nth(1).is_some_and(|code| code.starts_with('2')) => Ok(socket),
        status => Err(io::Error::other(format!("HTTPS_PROXY answers `{}`", Escaped(status)))),
    }
}
