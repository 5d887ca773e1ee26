//! The gateway's name server, over UDP and TCP.

use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use donjon_protocol::network::Transport;
use donjon_protocol::text::Escaped;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Result;
use rustix::net;

use super::names::Names;
use super::namespaces::{GATEWAY, WireSide};
use super::reactor::{Mailbox, Message};
use super::relay::RelayContext;
use crate::dns::{self, Query};

const PORT: u16 = 53;
/// Further questions wait in the sockets.
const AT_ONCE: usize = 64;

struct NameServer {
    udp: UdpSocket,
    tcp: TcpListener,
    names: Arc<Names>,
    mailbox: Mailbox,
    /// Questions carry data out, so an enclave that may connect nowhere may ask none.
    is_allowed: bool,
}

pub fn start(cx: &RelayContext) -> Result<()> {
    let open = |transport| {
        let socket = cx.namespaces.socket(WireSide::Gateway, transport, GATEWAY.into())?;
        net::bind(&socket, &SocketAddr::from((GATEWAY, PORT))).map(|()| socket)
    };
    let (udp, tcp) = (open(Transport::Udp)?, open(Transport::Tcp)?);
    net::listen(&tcp, 1024)?;
    let server = Arc::new(NameServer {
        udp: udp.into(),
        tcp: tcp.into(),
        names: cx.names.clone(),
        mailbox: cx.reactor.mailbox.clone(),
        is_allowed: cx.policy.connects_anywhere(),
    });
    cx.host.spawn("name server", move || server.serve())
}

impl NameServer {
    /// A client whose question is dropped asks again.
    fn serve(self: Arc<Self>) {
        loop {
            while Arc::strong_count(&self) > AT_ONCE {
                std::thread::sleep(Duration::from_millis(10));
            }
            let mut ready =
                [PollFd::new(&self.udp, PollFlags::IN), PollFd::new(&self.tcp, PollFlags::IN)];
            let _ = rustix::event::poll(&mut ready, None);
            let mut bytes = [0; dns::MAX_DATAGRAM];
            if let Ok((length, client)) = self.udp.recv_from(&mut bytes)
                && let Some(query) = Query::parse(&bytes[..length])
            {
                let server = self.clone();
                let _ = crate::spawn("lookup", move || {
                    let _ = server.udp.send_to(&query.fit_datagram(server.answer(&query)), client);
                });
            }
            if !ready[1].revents().is_empty() {
                let Ok((client, _)) = self.tcp.accept() else {
                    crate::pause_after_failed_accept();
                    continue;
                };
                let server = self.clone();
                let _ = crate::spawn("lookup", move || {
                    drop(dns::serve_stream(client, |it| server.answer(it)))
                });
            }
        }
    }

    fn answer(&self, query: &Query) -> Vec<u8> {
        if self.is_allowed {
            return query.answer(|name, addresses| self.names.record(name, addresses));
        }
        let name = query.name();
        let line = format!("lookup of {} refused; add --allow-connect HOST:PORT", Escaped(&name));
        self.mailbox.post(Message::Refused(line));
        query.refuse()
    }
}
