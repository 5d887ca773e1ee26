//! The messages with which a client gets an address by DHCP (RFC 2131 and 2132). No I/O.

use std::net::Ipv4Addr;
use std::time::Duration;

pub const SERVER_PORT: u16 = 67;
pub const CLIENT_PORT: u16 = 68;
const UDP: u8 = 17;
/// The size of a message's fixed fields, which the cookie follows.
const FIXED: usize = 236;
const COOKIE: [u8; 4] = [99, 130, 83, 99];
/// BOOTP's smallest message. Some relays drop a shorter one.
const SMALLEST: usize = 300;

const PAD: u8 = 0;
const SUBNET_MASK: u8 = 1;
const ROUTER: u8 = 3;
const NAME_SERVERS: u8 = 6;
const MTU: u8 = 26;
const REQUESTED_ADDRESS: u8 = 50;
const LEASE_TIME: u8 = 51;
const MESSAGE_TYPE: u8 = 53;
const SERVER: u8 = 54;
const PARAMETERS: u8 = 55;
const END: u8 = 255;

const DISCOVER: u8 = 1;
const OFFER: u8 = 2;
const REQUEST: u8 = 3;
const ACKNOWLEDGEMENT: u8 = 5;

#[derive(Clone, Debug, PartialEq)]
pub struct Lease {
    pub address: Ipv4Addr,
    pub prefix: u8,
    pub router: Ipv4Addr,
    pub name_servers: Vec<Ipv4Addr>,
    pub mtu: Option<u16>,
    pub server: Ipv4Addr,
    pub duration: Duration,
}

#[derive(Debug, PartialEq)]
pub enum ServerMessage {
    Offer(Lease),
    Acknowledgement(Lease),
}

pub struct DhcpClient {
    pub hardware_address: [u8; 6],
    pub transaction: [u8; 4],
}

impl DhcpClient {
    pub fn discover(&self, wanted: Option<Ipv4Addr>) -> Vec<u8> {
        self.message(DISCOVER, wanted.map(|it| (REQUESTED_ADDRESS, it)))
    }

    pub fn request(&self, offer: &Lease) -> Vec<u8> {
        self.message(REQUEST, [(REQUESTED_ADDRESS, offer.address), (SERVER, offer.server)])
    }

    fn message(&self, kind: u8, options: impl IntoIterator<Item = (u8, Ipv4Addr)>) -> Vec<u8> {
        // A request, from an Ethernet address of six bytes.
        let mut message = [&[1, 1, 6, 0], &self.transaction, &[0; 20][..]].concat();
        message.extend(self.hardware_address);
        message.resize(FIXED, 0);
        message.extend(COOKIE);
        message.extend([MESSAGE_TYPE, 1, kind]);
        message.extend([PARAMETERS, 4, SUBNET_MASK, ROUTER, NAME_SERVERS, MTU]);
        for (code, address) in options {
            message.extend([code, 4].into_iter().chain(address.octets()));
        }
        message.push(END);
        message.resize(SMALLEST, PAD);
        message
    }

    /// Takes a whole IPv4 packet. Gives `None` unless it answers this client, and can be used.
    pub fn read(&self, packet: &[u8]) -> Option<ServerMessage> {
        let datagram = packet.get(usize::from(packet.first()? & 0xf) * 4..)?;
        let (header, message) = datagram.split_first_chunk::<8>()?;
        let (fixed, options) = message.split_first_chunk::<FIXED>()?;
        let is_answer = packet[9] == UDP
            && header[2..4] == CLIENT_PORT.to_be_bytes()
            && fixed[0] == 2
            && fixed[4..8] == self.transaction
            && fixed[28..34] == self.hardware_address;
        let options = options.strip_prefix(&COOKIE).filter(|_| is_answer)?;
        let option = |code| find_option(options, code);
        let number = |code| option(code)?.first_chunk().copied().map(u32::from_be_bytes);
        let name_servers = option(NAME_SERVERS).unwrap_or_default().as_chunks::<4>().0;
        let mtu = option(MTU).and_then(|it| Some(u16::from_be_bytes(*it.first_chunk()?)));
        let lease = Lease {
            address: Ipv4Addr::from(*fixed[16..].first_chunk::<4>()?),
            prefix: number(SUBNET_MASK).map_or(32, u32::leading_ones) as u8,
            router: number(ROUTER)?.into(),
            name_servers: name_servers.iter().copied().map(Into::into).collect(),
            // IPv6 needs this much.
            mtu: mtu.filter(|mtu| *mtu >= 1280),
            server: number(SERVER)?.into(),
            duration: Duration::from_secs(number(LEASE_TIME)?.into()),
        };
        let is_usable =
            |it: Ipv4Addr| !(it.is_loopback() || it.is_unspecified() || it.octets()[0] >= 224);
        match option(MESSAGE_TYPE)? {
            _ if !is_usable(lease.address) || !is_usable(lease.router) => None,
            [OFFER] => Some(ServerMessage::Offer(lease)),
            [ACKNOWLEDGEMENT] => Some(ServerMessage::Acknowledgement(lease)),
            _ => None,
        }
    }
}

fn find_option(mut options: &[u8], wanted: u8) -> Option<&[u8]> {
    loop {
        options = match options {
            [PAD, rest @ ..] => rest,
            [code, length, rest @ ..] if *code != END => {
                let (value, rest) = rest.split_at_checked((*length).into())?;
                if *code == wanted {
                    return Some(value);
                }
                rest
            }
            _ => return None,
        };
    }
}
