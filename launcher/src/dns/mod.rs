//! Answers an enclave's DNS questions as this host would look them up.

#[allow(unsafe_code)]
mod sys;

use std::io::{self, Read, Write};
use std::net::{IpAddr, TcpStream};
use std::time::Duration;

use simple_dns::rdata::RData;
use simple_dns::{CLASS, OPCODE, Packet, PacketFlag, QCLASS, Question, RCODE, ResourceRecord};

pub(crate) use self::sys::addresses_of;

/// A longer answer is marked as truncated, and the client asks again over TCP.
pub const MAX_DATAGRAM: usize = 512;
const HEADER: usize = 12;
const MAX_ADDRESSES: usize = 64;
/// A fixed time to live, since the host's lookup does not tell the true one.
const TIME_TO_LIVE: u32 = 5;
const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);

const A: u16 = 1;
const AAAA: u16 = 28;
/// The types from TKEY to MAILA. They are not types of record, and two of them ask for a whole
/// zone.
const META_TYPES: std::ops::RangeInclusive<u16> = 249..=254;

/// A request with one question. Nothing else in it is passed on.
pub struct Query {
    id: u16,
    is_standard: bool,
    /// The question, with its type changed to A, since the parser takes only the types that it
    /// knows.
    question: Question<'static>,
    record_type: u16,
    /// Where the type lies, in the request and in any message with the same question.
    type_offset: usize,
}

impl Query {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let type_offset = HEADER + bytes.get(HEADER..)?.iter().position(|byte| *byte == 0)? + 1;
        let mut bytes = bytes.get(..type_offset + 4)?.to_vec();
        let record_type = u16::from_be_bytes(*bytes[type_offset..].first_chunk()?);
        bytes[type_offset..][..2].copy_from_slice(&A.to_be_bytes());
        // The counts of the sections that have been cut off.
        bytes[6..HEADER].fill(0);
        let packet = Packet::parse(&bytes).ok().filter(|it| !it.has_flags(PacketFlag::RESPONSE))?;
        let [question] = &packet.questions[..] else { return None };
        // Otherwise the name was compressed, or did not end where it seemed to.
        (packet.build_bytes_vec().ok()?[HEADER..] == bytes[HEADER..]).then(|| Self {
            id: packet.id(),
            is_standard: packet.opcode() == OPCODE::StandardQuery
                && question.qclass == QCLASS::CLASS(CLASS::IN)
                && !META_TYPES.contains(&record_type),
            question: question.clone().into_owned(),
            record_type,
            type_offset,
        })
    }

    pub fn name(&self) -> String {
        self.question.qname.to_string()
    }

    /// Looks the question up. If it asks for addresses, `on_addresses` is given the name and the
    /// addresses that were found.
    pub(crate) fn answer(&self, on_addresses: impl FnOnce(&str, &[IpAddr])) -> Vec<u8> {
        if !self.is_standard {
            return self.encode(self.reply(RCODE::NotImplemented));
        }
        if !matches!(self.record_type, A | AAAA) {
            let mut request = Packet::new_query(self.id);
            request.set_flags(PacketFlag::RECURSION_DESIRED);
            let answer = sys::ask_name_servers(&self.encode(request));
            return answer.unwrap_or_else(|| self.encode(self.reply(RCODE::ServerFailure)));
        }
        let name = self.name();
        let addresses = match addresses_of(&name) {
            Ok(addresses) => addresses,
            Err(code) => return self.encode(self.reply(code)),
        };
        on_addresses(&name, &addresses);
        let wanted = addresses.into_iter().filter(|it| it.is_ipv4() == (self.record_type == A));
        let records = wanted.take(MAX_ADDRESSES).map(|address| {
            let data = match address {
                IpAddr::V4(address) => RData::A(address.into()),
                IpAddr::V6(address) => RData::AAAA(address.into()),
            };
            ResourceRecord::new(self.question.qname.clone(), CLASS::IN, TIME_TO_LIVE, data)
        });
        let mut reply = self.reply(RCODE::NoError);
        reply.answers = records.collect();
        self.encode(reply)
    }

    pub fn refuse(&self) -> Vec<u8> {
        self.encode(self.reply(RCODE::Refused))
    }

    pub(crate) fn fit_datagram(&self, answer: Vec<u8>) -> Vec<u8> {
        if answer.len() <= MAX_DATAGRAM {
            return answer;
        }
        let mut reply = self.reply(RCODE::NoError);
        reply.set_flags(PacketFlag::TRUNCATION);
        self.encode(reply)
    }

    fn reply(&self, code: RCODE) -> Packet<'static> {
        let mut reply = Packet::new_reply(self.id);
        reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        *reply.rcode_mut() = code;
        reply
    }

    /// The message with this question in it.
    fn encode(&self, mut message: Packet<'static>) -> Vec<u8> {
        message.questions = vec![self.question.clone()];
        let mut bytes = message.build_bytes_vec_compressed().expect("a vector takes any write");
        bytes[self.type_offset..][..2].copy_from_slice(&self.record_type.to_be_bytes());
        bytes
    }
}

/// Answers the questions of one client over TCP, until it has no more.
pub(crate) fn serve_stream(
    mut client: TcpStream,
    answer: impl Fn(&Query) -> Vec<u8>,
) -> io::Result<()> {
    client.set_read_timeout(Some(CLIENT_TIMEOUT))?;
    client.set_write_timeout(Some(CLIENT_TIMEOUT))?;
    loop {
        let mut length = [0; 2];
        client.read_exact(&mut length)?;
        let mut query = vec![0; u16::from_be_bytes(length).into()];
        client.read_exact(&mut query)?;
        let reply = answer(&Query::parse(&query).ok_or(io::ErrorKind::InvalidData)?);
        client.write_all(&[&(reply.len() as u16).to_be_bytes()[..], &reply].concat())?;
    }
}
