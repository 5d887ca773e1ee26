//! Ethernet frames as a host can hand them to its guest's network card, from any address.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// What QEMU gives its first guest, and the link-local address that follows from it.
const GUEST_CARD: [u8; 6] = [0x52, 0x54, 0, 0x12, 0x34, 0x56];
const GUEST_V4: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 15);
const GUEST_V6: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0x5054, 0xff, 0xfe12, 0x3456);

const HOST_CARD: [u8; 6] = [0x52, 0x55, 10, 0, 2, 2];
const UDP: u8 = 17;

/// RFC 1071's.
fn checksum(bytes: &[u8]) -> [u8; 2] {
    let word = |pair: &[u8]| u32::from(pair[0]) << 8 | u32::from(*pair.get(1).unwrap_or(&0));
    let sum: u32 = bytes.chunks(2).map(word).sum();
    (0xffff - (sum % 0xffff) as u16).to_be_bytes()
}

pub fn datagram(from: IpAddr, port: u16, text: &str) -> Vec<u8> {
    let (length, port) = (8 + text.len() as u16, port.to_be_bytes());
    let mut udp = [&port, &port, &length.to_be_bytes(), &[0, 0], text.as_bytes()].concat();
    let (ether_type, header) = match from {
        IpAddr::V4(from) => {
            let [high, low] = (20 + length).to_be_bytes();
            let start = [0x45, 0, high, low, 0, 0, 0, 0, 64, UDP, 0, 0];
            let mut header = [&start[..], &from.octets(), &GUEST_V4.octets()].concat();
            let sum = checksum(&header);
            header[10..12].copy_from_slice(&sum);
            ([0x08, 0x00], header)
        }
        IpAddr::V6(from) => {
            let [high, low] = length.to_be_bytes();
            let addresses = [from.octets(), GUEST_V6.octets()].concat();
            let sum = checksum(&[&addresses[..], &[high, low, 0, UDP], &udp].concat());
            udp[6..8].copy_from_slice(&sum);
            ([0x86, 0xdd], [&[0x60, 0, 0, 0, high, low, UDP, 64], &addresses[..]].concat())
        }
    };
    [&GUEST_CARD[..], &HOST_CARD, &ether_type, &header, &udp].concat()
}
