use std::collections::BTreeSet;

use donjon_protocol::fault::FaultKind;
use donjon_protocol::keys::{Hash, Padding};
use donjon_test_needs::needs;
use donjon_tests::newest_otp;

use crate::store::{Store, fault, kind};

const ENCRYPT: &str = "openssl pkeyutl -encrypt -inkey key.pem -in message -out secret";

/// The same key twice: `strict`, and `lenient`, which has opted in to PKCS#1 v1.5.
fn store() -> Store {
    let store = Store::start();
    store
        .sh("openssl genrsa -out key.pem 2048; donjon key import strict key.pem
        donjon key import lenient key.pem --allow-pkcs1-decrypt")
        .ok();
    store
}

/// The ciphertext that decrypts to exactly these 256 bytes.
fn raw(store: &Store, padded: &[u8]) -> Vec<u8> {
    store.machine.file("message", padded);
    store.sh(&format!("{ENCRYPT} -pkeyopt rsa_padding_mode:none")).ok();
    store.read("secret")
}

/// `start`, with a first zero after it at `separator`, and letters elsewhere.
fn padded(start: [u8; 2], separator: Option<usize>) -> Vec<u8> {
    let mut block = [&start[..], &[b'x'; 254]].concat();
    separator.into_iter().for_each(|index| block[index] = 0);
    block
}

fn bad_paddings() -> [Vec<u8>; 6] {
    let starts = [[1, 2], [0, 1], [0, 0], [0, 2], [0, 2], [0, 2]];
    let separators = [Some(200), Some(200), Some(200), None, Some(2), Some(9)];
    std::array::from_fn(|index| padded(starts[index], separators[index]))
}

#[test]
fn oaep_from_openssl_decrypts_with_its_hash_and_label_only() {
    let (store, oaep) = (store(), "-pkeyopt rsa_padding_mode:oaep");
    store
        .sh(&format!(
            "{ENCRYPT} {oaep} -pkeyopt rsa_oaep_md:sha256
        donjon key decrypt strict secret --out plain; cmp plain message
        test $(stat -c %a plain) = 600
        {ENCRYPT} {oaep}; donjon key decrypt strict secret --hash sha1 | cmp - message"
        ))
        .ok();
    store.sh("donjon key decrypt strict secret").fails(1, "another key, padding or hash");
    store.sh("donjon key decrypt strict message").fails(1, "must have 256");

    store
        .sh(&format!(
            "{ENCRYPT} {oaep} -pkeyopt rsa_oaep_md:sha384 -pkeyopt rsa_mgf1_md:sha1 \
        -pkeyopt rsa_oaep_label:6869"
        ))
        .ok();
    let mut session = store.owner();
    let mut decrypt = |label: &[u8]| {
        let padding =
            Padding::Oaep { hash: Hash::Sha384, mask: Hash::Sha1, label: label.to_vec().into() };
        session.decrypt("strict", padding, &store.read("secret"))
    };
    assert_eq!(*decrypt(b"hi").unwrap(), store.read("message"));
    assert_eq!(kind(decrypt(b"ho")), FaultKind::Failed);
}

#[test]
fn pkcs1_is_only_for_keys_that_opt_in() {
    let store = store();
    store.sh(&format!("{ENCRYPT}; donjon key decrypt lenient secret --pkcs1 | cmp - message")).ok();
    store.sh("donjon key decrypt strict secret --pkcs1").fails(3, "--allow-pkcs1-decrypt");
    store.sh("donjon key gen ec --type p256 --allow-pkcs1-decrypt").fails(1, "only an RSA key");
}

#[test]
fn bad_padding_cannot_be_told_from_good() {
    let store = store();
    let mut session = store.owner();
    let mut decrypt = |padding, ciphertext: &[u8]| session.decrypt("lenient", padding, ciphertext);
    for separator in [10, 200, 255] {
        let block = padded([0, 2], Some(separator));
        assert_eq!(*decrypt(Padding::Pkcs1, &raw(&store, &block)).unwrap(), block[separator + 1..]);
    }
    let (mut plaintexts, mut errors) = (BTreeSet::new(), BTreeSet::new());
    for block in bad_paddings() {
        let ciphertext = raw(&store, &block);
        let plaintext = decrypt(Padding::Pkcs1, &ciphertext).unwrap().to_vec();
        // An answer that changed would give itself away, and so would one with the block in it.
        assert_eq!(*decrypt(Padding::Pkcs1, &ciphertext).unwrap(), plaintext);
        assert!(plaintext.len() <= 245 && !plaintext.windows(8).any(|it| it == b"xxxxxxxx"));
        plaintexts.insert(plaintext);
        errors.insert(fault(decrypt(Padding::default(), &ciphertext)).message);
    }
    assert!(plaintexts.len() > 1);
    assert_eq!(errors.len(), 1, "OAEP tells a first byte of zero from another: {errors:?}");
}

#[needs(newest_otp)]
#[test]
fn implicit_rejection_gives_the_bytes_that_a_newer_openssl_gives() {
    let prefix = newest_otp();
    let store = store();
    let mut session = store.owner();
    for block in bad_paddings() {
        let ours = session.decrypt("lenient", Padding::Pkcs1, &raw(&store, &block)).unwrap();
        store
            .sh(&format!(
                "{prefix}/bin/openssl pkeyutl -decrypt -inkey key.pem -in secret -out theirs"
            ))
            .ok();
        assert_eq!(*ours, store.read("theirs"));
    }
}
