use std::net::{Ipv4Addr, Ipv6Addr};

use donjon_protocol::encoding::{decode, encode};
use donjon_protocol::identity::Limits;
use donjon_protocol::network::{Destination, Ports, Transport};
use proptest::prelude::*;

use crate::support::{seeded, text};

fn rule(text: &str) -> Destination {
    text.parse().unwrap()
}

/// Every host name stands for every address here.
fn allows(text: &str, to: &str) -> bool {
    rule(text).allows(Transport::Tcp, to.parse().unwrap(), |_, _| true)
}

#[test]
fn a_link_local_address_is_allowed_only_by_a_rule_that_names_it() {
    for (to, naming) in [
        ("169.254.169.254:80", "169.254.169.254:80"),
        ("169.254.0.1:80", "169.254.0.0/16:80"),
        ("[::ffff:169.254.169.254]:80", "169.254.169.0/24:80"),
        ("[fe80::1]:80", "[fe80::/10]:80"),
        ("[febf::1]:80", "[febf::1]:80"),
        ("[fd00:ec2::254]:80", "[fd00:ec2::254]:80"),
        ("[fd20:ce::254]:80", "[fd20:ce::254]:80"),
    ] {
        assert!(allows(naming, to), "{naming}");
        for wide in
            ["80", "0.0.0.0/0:80", "169.254.0.0/15:80", "[::/0]:80", "[fc00::/7]:80", "a.test:80"]
        {
            assert!(!allows(wide, to), "{wide} to {to}");
            assert!(!rule(naming).is_within(&[rule(wide)]), "{naming} within {wide}");
        }
    }
    for to in ["169.253.255.255:80", "169.255.0.0:80", "127.0.0.1:80", "[fd00:ec2::253]:80"] {
        assert!(allows("80", to), "{to}");
    }
}

#[test]
fn each_rule_has_one_form() {
    for (written, shown) in [
        (" 80-80/TCP", "80"),
        ("DB.Example.test.:53/UDP", "db.example.test:53/udp"),
        ("10.0.0.1/32:80", "10.0.0.1:80"),
        ("[FD00::]/8:80", "[fd00::/8]:80"),
        ("[::ffff:10.0.0.0/104]:80", "10.0.0.0/8:80"),
    ] {
        assert_eq!(rule(written).to_string(), shown);
    }
    for bad in [
        ":80",
        "10.0.0:80",
        "010.0.0.1:80",
        "[10.0.0.1]:80",
        "[::1]1:80",
        "a..b:80",
        "*.test:80",
        "::/0:80",
    ] {
        assert!(bad.parse::<Destination>().is_err(), "{bad}");
    }
}

#[test]
fn single_tcp_ports_are_stored_as_they_were_before_there_were_other_rules() {
    let before = Limits { listen: [443].into(), connect: [80].into(), ..Limits::default() };
    let mut limits = Limits::default();
    limits.set_connect_rules([rule("80"), rule("53/udp")]);
    limits.set_listen_rules(["443".parse().unwrap()]);
    assert_eq!(decode::<Limits>(&encode(&limits)).unwrap(), limits);
    assert_ne!(encode(&limits), encode(&before));
    limits.set_connect_rules([rule("80")]);
    assert_eq!(encode(&limits), encode(&before));
}

fn ports() -> impl Strategy<Value = Ports> {
    (1..12u16, 0..6u16, "|/udp").prop_map(|(first, more, udp)| {
        let first = first + 65519;
        format!("{first}-{}{udp}", first + more).parse().unwrap()
    })
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn a_rule_reads_back_from_what_is_stored(
        written in prop_oneof![text(), r"(\[[0-9a-f:]{2,6}(/[0-9]{1,3})?\]:|[a-zA-Z0-9._-]{1,6}:)?[0-9]{1,5}(-[0-9]{1,5})?(/udp)?"],
    ) {
        match written.parse::<Destination>() {
            Ok(rule) => prop_assert_eq!(decode::<Destination>(&encode(&rule))?, rule),
            Err(_) => prop_assert!(decode::<Destination>(&encode(&written)).is_err()),
        }
    }

    #[test]
    fn a_network_holds_the_addresses_that_share_its_prefix(bits: u128, prefix in 0..=32u32, flip in 0..32u32) {
        // Far from the link-local ones.
        let (v4, v6) = (bits as u32 & 0x07ff_ffff, bits >> 5);
        let base = Ipv4Addr::from(v4 & !u32::MAX.unbounded_shr(prefix));
        let to = format!("{}:80", Ipv4Addr::from(v4 ^ (1 << 31 >> flip)));
        let network = format!("{base}/{prefix}:80");
        prop_assert_eq!(allows(&network, &to), flip >= prefix);
        let base = Ipv6Addr::from(v6 & !u128::MAX.unbounded_shr(prefix * 4));
        let to = format!("[{}]:80", Ipv6Addr::from(v6 ^ (1 << 127 >> (flip * 4))));
        let network = format!("[{base}/{}]:80", prefix * 4);
        prop_assert_eq!(allows(&network, &to), flip >= prefix);
    }

    #[test]
    fn ports_lie_within_others_just_when_each_does(
        wanted in ports(),
        offered in prop::collection::vec(ports(), 0..8),
    ) {
        let is_offered = |port| offered.iter().any(|it| it.contains(wanted.transport(), port));
        prop_assert_eq!(wanted.is_within(offered.clone()), wanted.range().all(is_offered));
    }
}
