use std::net::Ipv4Addr;

use donjon_guest::network::dhcp::{DhcpClient, Lease, ServerMessage};
use proptest::prelude::*;
use proptest::sample::Index;

use crate::support::seeded;

const CLIENT: DhcpClient = DhcpClient { hardware_address: [2, 0, 0, 0, 0, 1], transaction: [7; 4] };
/// Where the DHCP message begins, after the headers of IP and UDP.
const MESSAGE: usize = 28;

/// As Google Cloud gives it: one address, with a router outside its network.
fn acknowledgement(address: [u8; 4]) -> Vec<u8> {
    let mut message = CLIENT.discover(None)[..240].to_vec();
    message[0] = 2;
    message[16..20].copy_from_slice(&address);
    let options: [&[u8]; 8] = [
        &[53, 1, 5, 0, 0],
        &[54, 4, 10, 0, 0, 254],
        &[1, 4, 255, 255, 255, 255],
        &[3, 8, 10, 0, 0, 1, 10, 0, 0, 2],
        &[6, 4, 10, 0, 0, 53],
        &[26, 2, 5, 180],
        &[51, 4, 0, 0, 14, 16],
        &[255],
    ];
    let headers = [[0x45, 0, 0, 0], [0; 4], [64, 17, 0, 0], [0; 4], [0; 4], [0, 67, 0, 68], [0; 4]];
    [headers.as_flattened(), &message, &options.concat()].concat()
}

#[test]
fn a_lease_is_read_whole() {
    let lease = Lease {
        address: Ipv4Addr::new(10, 0, 0, 9),
        prefix: 32,
        router: Ipv4Addr::new(10, 0, 0, 1),
        name_servers: vec![Ipv4Addr::new(10, 0, 0, 53)],
        mtu: Some(1460),
        server: Ipv4Addr::new(10, 0, 0, 254),
        duration: std::time::Duration::from_secs(3600),
    };
    let read = CLIENT.read(&acknowledgement([10, 0, 0, 9]));
    assert_eq!(read, Some(ServerMessage::Acknowledgement(lease)));
}

#[test]
fn an_answer_to_another_client_and_an_address_of_the_loopback_are_ignored() {
    for (field, offset) in [("op", 0), ("xid", 4), ("chaddr", 33), ("cookie", 236)] {
        let mut packet = acknowledgement([10, 0, 0, 9]);
        packet[MESSAGE + offset] ^= 1;
        assert_eq!(CLIENT.read(&packet), None, "{field}");
    }
    for address in [[127, 0, 0, 2], [0; 4], [224, 0, 0, 1], [255; 4]] {
        assert_eq!(CLIENT.read(&acknowledgement(address)), None, "{address:?}");
    }
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn no_damage_gives_a_lease_that_cannot_be_applied(edits: Vec<(Index, u8)>, end: Option<Index>) {
        let mut packet = acknowledgement([10, 0, 0, 9]);
        edits.iter().take(4).for_each(|(place, byte)| *place.get_mut(&mut packet) = *byte);
        packet.truncate(end.map_or(usize::MAX, |it| it.index(packet.len())));
        if let Some(ServerMessage::Offer(it) | ServerMessage::Acknowledgement(it)) = CLIENT.read(&packet) {
            prop_assert!(it.prefix <= 32 && !it.address.is_loopback() && !it.router.is_loopback());
        }
    }
}
