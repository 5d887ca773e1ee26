use donjon_protocol::fault::FaultKind;
use donjon_protocol::keys::{Hash, KeyType, Scheme};
use donjon_tests::Machine;

use crate::store::{Store, fault, kind};

#[test]
fn the_default_store_is_started_with_a_notice_and_no_other_is() {
    let machine = Machine::default();
    machine.donjon(&["key", "import", "web", "absent.pem"]).fails(1, "absent.pem");
    machine.donjon(&["key", "list", "--in", "other"]).fails(1, "other");
    assert_eq!(machine.donjon(&["ps", "--json"]).json(), serde_json::json!([]));

    let first = machine.donjon(&["key", "gen", "web", "--type", "P-256", "--json"]);
    assert!(first.stderr.contains("starting one"), "{first:?}");
    assert_eq!(first.json()["type"], "p256");
    machine.donjon(&["stop", "keys"]).ok();
    assert_eq!(machine.donjon(&["key", "list", "--json"]).json()[0]["label"], "web");
}

#[test]
fn openssl_verifies_what_each_type_signs_and_only_that() {
    let store = Store::start();
    store.sh("head -c 300000 /dev/urandom > long; cp long longer; echo >> longer; : > empty").ok();
    for name in ["rsa2048", "rsa3072", "rsa4096", "p256", "p384"] {
        store.sh(&format!("donjon key gen {name} --type {name}; donjon key pub {name} > pub")).ok();
        let text = store.sh("openssl pkey -pubin -in pub -noout -text").ok();
        assert!(text.contains(&format!("({} bit)", name.trim_start_matches(char::is_alphabetic))));
        store.sh(&format!(
            "donjon key sign {name} empty --out sig; openssl dgst -sha256 -verify pub -signature sig empty
            donjon key sign {name} - < long > sig; openssl dgst -sha256 -verify pub -signature sig long"
        )).ok();
        assert_eq!(store.sh("openssl dgst -sha256 -verify pub -signature sig longer").status, 1);
    }
    let verify = "openssl pkeyutl -verify -pubin -inkey pub -rawin -sigfile sig -in";
    store
        .sh(&format!(
            "donjon key gen ed --type ed25519; donjon key pub ed > pub
        donjon key sign ed long --out sig; {verify} long"
        ))
        .ok();
    assert_eq!(store.sh(&format!("{verify} longer")).status, 1);
    store.sh("donjon key sign ed long --pss").fails(2, "--pss is for RSA");
    store.sh("truncate -s 33M huge; donjon key sign ed huge").fails(1, "up to 32M");
}

#[test]
fn every_hash_signs_with_every_key() {
    Store::start()
        .sh(r#"
        for type in rsa2048 p256 p384; do
            donjon key gen $type --type $type; donjon key pub $type > $type.pub
        done
        for hash in sha1 sha224 sha256 sha384 sha512; do
            for type in rsa2048 p256 p384; do
                donjon key sign $type message --hash $hash --out sig
                openssl dgst -$hash -verify $type.pub -signature sig message
            done
            donjon key sign rsa2048 message --hash $hash --pss --out sig
            openssl dgst -$hash -verify rsa2048.pub -signature sig \
                -sigopt rsa_padding_mode:pss -sigopt rsa_pss_saltlen:digest message
        done"#)
        .ok();
}

#[test]
fn pss_has_the_salt_and_the_mask_that_were_asked_for() {
    let store = Store::start();
    store.sh("donjon key gen rsa --type rsa2048; donjon key pub rsa > pub").ok();
    let (mut session, digest) = (store.owner(), Hash::Sha256.of(&store.read("message")));
    let pss = |salt| Scheme::RsaPss { hash: Hash::Sha256, mask: Hash::Sha1, salt };
    let verify = |salt: u16| {
        store
            .sh(&format!(
                "openssl dgst -sha256 -verify pub -signature sig -sigopt rsa_padding_mode:pss \
             -sigopt rsa_mgf1_md:sha1 -sigopt rsa_pss_saltlen:{salt} message"
            ))
            .status
    };
    for salt in [0, 20, 222] {
        store.machine.file("sig", session.sign("rsa", pss(salt), digest.as_ref()).unwrap());
        assert_eq!((verify(salt), verify(32)), (0, 1));
    }
    assert!(fault(session.sign("rsa", pss(223), digest.as_ref())).message.contains("0 to 222"));
}

#[test]
fn fixed_width_ecdsa_keeps_its_leading_zeros() {
    use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED, UnparsedPublicKey};
    let store = Store::start();
    let mut session = store.owner();
    let key = session.generate_key("ec", KeyType::P256).unwrap();
    let public = UnparsedPublicKey::new(&ECDSA_P256_SHA256_FIXED, &key.spki[..]);
    let mut sign = || session.sign("ec", Scheme::Ecdsa, Hash::Sha256.of(b"text").as_ref()).unwrap();
    for half in [0, 32] {
        let short = std::iter::repeat_with(&mut sign).find(|it| it[half] == 0).unwrap();
        assert_eq!(short.len(), 64);
        public.verify(b"text", &short).unwrap();
    }
}

#[test]
fn a_request_that_does_not_fit_its_key_fails_and_the_session_goes_on() {
    let store = Store::start();
    let mut session = store.owner();
    session.generate_key("rsa", KeyType::Rsa(2048)).unwrap();
    session.generate_key("ec", KeyType::P256).unwrap();
    session.generate_key("ed", KeyType::Ed25519).unwrap();
    let unfit = [
        ("rsa", Scheme::Ecdsa, 32),
        ("rsa", Scheme::Ed25519, 32),
        ("rsa", Scheme::RsaPkcs1, 246),
        ("rsa", Hash::Sha256.pss(), 31),
        ("ec", Scheme::RsaPkcs1, 32),
        ("ec", Scheme::Ecdsa, 0),
        ("ec", Scheme::Ecdsa, 1000),
        ("ed", Scheme::EcdsaDer, 32),
    ];
    for (label, scheme, size) in unfit {
        assert_eq!(kind(session.sign(label, scheme, &vec![1; size])), FaultKind::Failed);
    }
    assert_eq!(kind(session.generate_key("small", KeyType::Rsa(1024))), FaultKind::Failed);
    assert_eq!(session.sign("rsa", Scheme::RsaPkcs1, &[1; 245]).unwrap().len(), 256);
}
