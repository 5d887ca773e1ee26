//! Properties of what reads key files.

#[path = "../../../protocol/tests/support/mod.rs"]
mod support;

use donjon_keyfiles::{pem, read_certificates, read_key};
use donjon_protocol::keys::Material;
use proptest::prelude::*;
use proptest::sample::Index;
use support::{damage, seeded};

/// An Ed25519 key in PKCS#8 (RFC 8410).
fn pkcs8(seed: [u8; 32]) -> Vec<u8> {
    [b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20", &seed[..]].concat()
}

fn read(file: &[u8]) -> Option<Vec<u8>> {
    match read_key(file, Some(b"unused")).ok()?.material {
        Material::Pkcs8(der) => Some(der.to_vec()),
        _ => None,
    }
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn a_key_survives_being_mailed(
        seed: [u8; 32],
        before in "\u{feff}?([a-zA-Zé:, -]{0,30}\n){0,3}",
        ending in "[ \t]?(\r|\n|\r\n|\n\n) {0,4}",
        after in "[a-zA-Z,\n -]{0,30}",
    ) {
        let mailed = before + &pem("PRIVATE KEY", &pkcs8(seed)).replace('\n', &ending) + &after;
        prop_assert_eq!(read(mailed.as_bytes()), Some(pkcs8(seed)));
    }

    #[test]
    fn a_key_that_is_cut_short_is_refused(seed: [u8; 32], cut: Index) {
        for whole in [pkcs8(seed), pem("PRIVATE KEY", &pkcs8(seed)).trim_end().into()] {
            prop_assert_eq!(read(&whole), Some(pkcs8(seed)));
            prop_assert_eq!(read(&whole[..cut.index(whole.len())]), None);
        }
    }

    #[test]
    fn what_is_read_from_a_damaged_file_reads_back_the_same(seed: [u8; 32], damage in damage()) {
        let der = damage.to(&pkcs8(seed));
        let labels = ["PRIVATE KEY", "ENCRYPTED PRIVATE KEY", "OPENSSH PRIVATE KEY", "CERTIFICATE"];
        let texts = [damage.to(pem("PRIVATE KEY", &pkcs8(seed)).as_bytes()), der.clone()];
        for file in labels.map(|label| pem(label, &der).into_bytes()).into_iter().chain(texts) {
            prop_assert!(read_certificates(&file).is_err());
            if let Some(key) = read(&file) {
                prop_assert_eq!(read(&key), Some(key));
            }
        }
    }
}
