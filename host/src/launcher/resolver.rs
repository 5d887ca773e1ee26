//! A name server over TCP for one enclave, which answers as this host would look names up.

use std::io::{self, Read, Write};
use std::net::{IpAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE};

use super::door::readable;

const AT_ONCE: usize = 32;
const TIME_TO_LIVE: u32 = 5;

pub fn serve(listener: &TcpListener, exited: &OwnedFd) {
    let busy = Arc::new(());
    while !readable([exited.as_fd(), listener.as_fd()], None)[0] {
        if Arc::strong_count(&busy) > AT_ONCE {
            std::thread::sleep(Duration::from_millis(10));
        } else if let Ok((client, _)) = listener.accept() {
            let busy = busy.clone();
            // An enclave whose question is dropped asks again.
            let _ = crate::spawn("resolver", move || drop((answer(client), busy)));
        } else {
            crate::pause_after_failed_accept();
        }
    }
}

fn answer(mut client: TcpStream) -> io::Result<()> {
    client.set_read_timeout(Some(Duration::from_secs(5)))?;
    let mut length = [0; 2];
    client.read_exact(&mut length)?;
    let mut query = vec![0; u16::from_be_bytes(length).min(512).into()];
    client.read_exact(&mut query)?;
    let reply = reply(Packet::parse(&query).map_err(io::Error::other)?);
    let reply = reply.build_bytes_vec().map_err(io::Error::other)?;
    client.write_all(&[&(reply.len() as u16).to_be_bytes()[..], &reply].concat())
}

fn reply(query: Packet) -> Packet {
    let mut reply = Packet::new_reply(query.id());
    reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
    match &query.questions[..] {
        [question] if matches!(question.qtype, QTYPE::TYPE(TYPE::A | TYPE::AAAA)) => {
            let found = (question.qname.to_string(), 0).to_socket_addrs();
            if found.is_err() {
                *reply.rcode_mut() = RCODE::NameError;
            }
            let records = found.into_iter().flatten().take(64).map(|address| {
                let data = match address.ip() {
                    IpAddr::V4(address) => RData::A(address.into()),
                    IpAddr::V6(address) => RData::AAAA(address.into()),
                };
                ResourceRecord::new(question.qname.clone(), CLASS::IN, TIME_TO_LIVE, data)
            });
            reply.answers = records.filter(|record| record.match_qtype(question.qtype)).collect();
        }
        _ => *reply.rcode_mut() = RCODE::NotImplemented,
    }
    reply.questions = query.questions;
    reply
}
