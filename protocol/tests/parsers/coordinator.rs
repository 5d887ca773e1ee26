use donjon_protocol::coordinator::{BadCoordinator, CoordinatorAddress};
use donjon_protocol::crypto::PublicKey;
use proptest::collection::vec;
use proptest::prelude::*;

use crate::support::seeded;

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn an_address_reads_the_same_in_any_case_and_with_spaces(
        key in any::<[u8; 32]>().prop_map(PublicKey),
        addresses in vec("([a-z0-9.-]{1,12}|\\[::[1-9]\\]):[1-9][0-9]{0,3}", 1..6),
    ) {
        let typed = format!(" {key} @ {} ", addresses.join(" , ")).to_uppercase();
        let wanted = CoordinatorAddress { key, addresses };
        prop_assert_eq!(typed.parse(), Ok(wanted.clone()));
        prop_assert_eq!(wanted.to_string().parse(), Ok(wanted));
    }

    #[test]
    fn any_other_text_gives_a_harmless_message(place in "\\PC{0,20}[\x1b\n/]?:?[0-9]{0,6}") {
        match format!("{}@{place}", PublicKey::default()).parse::<CoordinatorAddress>() {
            Ok(read) => prop_assert!(read.addresses.concat().bytes().all(|it| it.is_ascii_graphic())),
            Err(error) => prop_assert!(!error.to_string().contains(char::is_control)),
        }
    }
}

#[test]
fn each_mistake_is_named() {
    let error = |text: &str| {
        text.replace("KEY", &PublicKey::default().to_string())
            .parse::<CoordinatorAddress>()
            .unwrap_err()
    };
    for text in ["host:1", "KEY", "0123@host:1"] {
        assert_eq!(error(text), BadCoordinator::Key);
    }
    for place in ["host", "host:0", ":1", "::1:1", "http://host:1", ""] {
        assert_eq!(error(&format!("KEY@a:1,{place}")), BadCoordinator::Address(place.into()));
    }
    assert_eq!(error("KEY@a:1,a:2,a:3,a:4,a:5,a:6"), BadCoordinator::TooMany);
}
