//! Registers the node with this host's port mapper, for as long as a connection to it stays open.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use crate::Error;

const DEFAULT_PORT: u16 = 4369;
const ALIVE2_REQ: u8 = 120;
const ALIVE2_X_RESP: u8 = 118;
const HIDDEN: u8 = 72;
const TCP_IPV4: u8 = 0;
const PATIENCE: Duration = Duration::from_secs(20);

/// Gives the connection and the node's creation. Like `erl`, it starts an epmd if none runs.
pub fn start_and_register(
    alive: &str,
    port: u16,
    notice: fn(String),
) -> Result<(TcpStream, u32), Error> {
    let socket = connect().or_else(|_| {
        notice("starting epmd, as `erl` would".into());
        let mut epmd = Command::new("epmd");
        epmd.arg("-daemon").stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        epmd.status()?;
        let deadline = Instant::now() + PATIENCE;
        loop {
            match connect() {
                Err(_) if Instant::now() < deadline => {
                    std::thread::sleep(Duration::from_millis(10))
                }
                ended => return ended,
            }
        }
    });
    let socket = socket.map_err(Error::NoEpmd)?;
    let creation = register(&socket, alive, port).map_err(Error::Epmd)?;
    Ok((socket, creation.ok_or_else(|| Error::NameTaken(alive.into()))?))
}

/// Registers again whenever epmd has been restarted.
pub fn stay_registered(mut socket: TcpStream, alive: &str, port: u16) -> ! {
    loop {
        let _ = io::copy(&mut socket, &mut io::sink());
        std::thread::sleep(Duration::from_secs(1));
        if let Some(new) = connect().ok().filter(|new| register(new, alive, port).is_ok()) {
            socket = new;
        }
    }
}

fn connect() -> io::Result<TcpStream> {
    let port = std::env::var("ERL_EPMD_PORT").ok().and_then(|port| port.parse().ok());
    TcpStream::connect((Ipv4Addr::LOCALHOST, port.unwrap_or(DEFAULT_PORT)))
}

/// `None` if the name is taken.
fn register(mut socket: &TcpStream, alive: &str, port: u16) -> io::Result<Option<u32>> {
    let (versions, no_extra) = ([0, 6, 0, 6], [0, 0]);
    let request = [
        &[ALIVE2_REQ][..],
        &port.to_be_bytes(),
        &[HIDDEN, TCP_IPV4],
        &versions,
        &crate::handshake::counted(alive.as_bytes()),
        &no_extra,
    ];
    socket.write_all(&crate::handshake::counted(&request.concat()))?;
    let (mut head, mut creation) = ([0; 2], [0; 4]);
    socket.set_read_timeout(Some(PATIENCE))?;
    socket.read_exact(&mut head)?;
    match head {
        [ALIVE2_X_RESP, 0] => socket.read_exact(&mut creation)?,
        [_, 1..=u8::MAX] => return Ok(None),
        _ => return Err(io::Error::other("it is older than OTP 23")),
    }
    socket.set_read_timeout(None)?;
    Ok(Some(u32::from_be_bytes(creation)))
}
