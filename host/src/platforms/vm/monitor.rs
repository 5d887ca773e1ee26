//! Has QEMU forward ports, through its machine protocol (QMP).
//!
//! A guest may have taken QEMU over, so its answers are input.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::{Duration, Instant};

use donjon_launcher::PortForwarder;
use donjon_protocol::network::Transport;
use parking_lot::Mutex;
use rustix::io::Errno;
use serde_json::{Value, json};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_LINE: u64 = 16 << 10;

pub struct QemuMonitor {
    listener: UnixListener,
    /// Accepted at its first use. QEMU connects before its guest runs.
    connection: Mutex<Option<BufReader<UnixStream>>>,
}

impl QemuMonitor {
    /// Listens at `socket` in `folder`.
    pub fn listen(folder: &Path) -> io::Result<Self> {
        let listener = donjon_local_files::with_socket(folder, |path| UnixListener::bind(path))?;
        listener.set_nonblocking(true)?;
        Ok(Self { listener, connection: Mutex::default() })
    }

    /// Gives what a command of the human monitor prints. QMP has none of its own for this.
    fn run(&self, command_line: String) -> io::Result<String> {
        let mut connection = self.connection.lock();
        let qemu = match &mut *connection {
            Some(qemu) => qemu,
            none => {
                let mut qemu = BufReader::new(self.listener.accept()?.0);
                qemu.get_ref().set_read_timeout(Some(ANSWER_TIMEOUT))?;
                qemu.get_ref().set_write_timeout(Some(ANSWER_TIMEOUT))?;
                execute(&mut qemu, json!({ "execute": "qmp_capabilities" }))?;
                none.insert(qemu)
            }
        };
        let arguments = json!({ "command-line": command_line });
        let command = json!({ "execute": "human-monitor-command", "arguments": arguments });
        Ok(execute(qemu, command)?.as_str().unwrap_or_default().into())
    }
}

fn execute(qemu: &mut BufReader<UnixStream>, command: Value) -> io::Result<Value> {
    qemu.get_ref().write_all(format!("{command}\n").as_bytes())?;
    let deadline = Instant::now() + ANSWER_TIMEOUT;
    // The greeting and events come unasked.
    while Instant::now() < deadline {
        let mut line = Vec::new();
        qemu.by_ref().take(MAX_LINE).read_until(b'\n', &mut line)?;
        let message: Value = serde_json::from_slice(&line)?;
        match (message.get("return"), message.get("error")) {
            (Some(result), _) => return Ok(result.clone()),
            (None, Some(_)) => return Err(Errno::PROTO.into()),
            (None, None) => {}
        }
    }
    Err(Errno::TIMEDOUT.into())
}

fn rule(transport: Transport, address: SocketAddr) -> io::Result<String> {
    let SocketAddr::V4(address) = address else { return Err(Errno::AFNOSUPPORT.into()) };
    Ok(format!("{}:{address}", if transport == Transport::Tcp { "tcp" } else { "udp" }))
}

impl PortForwarder for QemuMonitor {
    fn publish(&self, transport: Transport, address: SocketAddr) -> io::Result<()> {
        let command = format!("hostfwd_add {}-:{}", rule(transport, address)?, address.port());
        if self.run(command)?.is_empty() {
            return Ok(());
        }
        // QEMU does not say why, and the workload should get the error that the host gives.
        match transport {
            Transport::Tcp => drop(TcpListener::bind(address)?),
            Transport::Udp => drop(UdpSocket::bind(address)?),
        }
        Err(Errno::ADDRINUSE.into())
    }

    fn unpublish(&self, transport: Transport, address: SocketAddr) -> io::Result<()> {
        self.run(format!("hostfwd_remove {}", rule(transport, address)?)).map(drop)
    }
}
