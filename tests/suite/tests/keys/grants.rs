use donjon_protocol::encoding::encode;
use donjon_protocol::fault::FaultKind::{Missing, Refused};
use donjon_protocol::keys::{Hash, KeyRequest, KeyType, Material, Padding, Scheme};
use donjon_protocol::session::LogView;
use donjon_session::Session;
use donjon_tests::{Machine, free_port};

use crate::store::{Store, fault, kind, labels};

#[test]
fn a_token_for_one_key_can_neither_use_nor_see_another() {
    let store = Store::start();
    let [web, _] = ["web", "web2"].map(|it| store.owner().generate_key(it, KeyType::P256).unwrap());
    let other = store.owner().key_info("web2").unwrap();
    let mut caller = store.caller("server", "sign:web");
    caller.sign_message(&web, b"text").unwrap();
    caller.attest_key("web").unwrap();
    assert_eq!(caller.keys_with_id(&web.id).unwrap(), std::slice::from_ref(&web));
    assert_eq!(labels(&mut caller), ["web"]);
    assert_eq!(caller.keys_with_id(&other.id).unwrap(), []);

    // A key that is hidden is answered for exactly as one that is not there.
    let mut probe = || {
        assert_eq!(caller.find_key("web2").unwrap(), None);
        [fault(caller.sign_message(&other, b"text")), fault(caller.attest_key("web2"))]
    };
    let hidden = probe();
    assert_eq!(hidden.each_ref().map(|it| it.kind), [Refused, Missing]);
    store.owner().delete_key("web2").unwrap();
    assert_eq!(probe(), hidden);

    let log = store.sh("donjon audit keys --json").json();
    for (target, outcome) in [("web", "allowed"), ("web2", "refused")] {
        let wanted =
            [("caller", "server"), ("operation", "sign"), ("target", target), ("outcome", outcome)];
        let mut entries = log.as_array().unwrap().iter();
        assert!(entries.any(|it| wanted.iter().all(|(field, value)| it[field] == *value)), "{log}");
    }
}

#[test]
fn made_up_labels_do_not_hide_which_key_signed() {
    let store = Store::start();
    let keys = ["a", "b", "c"].map(|it| store.owner().generate_key(it, KeyType::P256).unwrap());
    let mut caller = store.caller("server", "sign:*");
    for key in &keys {
        for label in (0..1000).map(|number| format!("made-up-{number}")) {
            assert_eq!(caller.find_key(&label).unwrap(), None);
            assert_eq!(kind(caller.sign(label.as_str(), Scheme::Ecdsa, &[0; 32])), Missing);
        }
        caller.sign_message(key, b"text").unwrap();
    }
    let log = store.sh("donjon audit keys --json").json();
    let entries = log.as_array().unwrap().iter().filter(|it| it["caller"] == "server");
    let targets = entries.map(|it| it["target"].as_str().unwrap()).filter(|it| *it != "*");
    assert_eq!(targets.collect::<Vec<_>>(), ["a", "b", "c"]);
}

#[test]
fn each_permit_allows_its_own_operations_and_no_others() {
    type Attempt = fn(&mut Session) -> donjon_session::Result<()>;
    let attempts: [(&str, Attempt); 6] = [
        ("sign", |it| it.sign("rsa", Scheme::RsaPkcs1, b"text").map(drop)),
        ("decrypt", |it| it.decrypt("rsa", Padding::Pkcs1, &[1; 256]).map(drop)),
        ("generate", |it| it.generate_key("made", KeyType::P256).map(drop)),
        ("import", |it| {
            let material = Material::Scalar(KeyType::P256, [7][..].into());
            it.import_key("brought", material, Vec::new()).map(drop)
        }),
        ("manage", |it| it.certify_key("rsa", Vec::new()).map(drop)),
        ("manage", |it| it.delete_key("rsa").map(drop)),
    ];
    let store = Store::start();
    store.sh("donjon key gen rsa --type rsa2048 --allow-pkcs1-decrypt").ok();
    assert!(labels(&mut store.caller("reader", "logs:*")).is_empty());
    for permit in ["sign", "decrypt", "generate", "import", "manage"] {
        let mut caller = store.caller(permit, &format!("{permit}:*"));
        for (needed, attempt) in attempts {
            match attempt(&mut caller) {
                result if needed == permit => result.unwrap(),
                result => assert_eq!(kind(result), Refused, "{permit} gave {needed}"),
            }
        }
    }
    assert_eq!(store.labels(), ["brought", "made"]);
}

#[test]
fn the_command_works_elsewhere_with_a_token_until_it_is_revoked() {
    let address = format!("127.0.0.1:{}", free_port());
    let (store, elsewhere) = (Store::start_with(&["--listen", &address]), Machine::default());
    store.sh("donjon key gen web --type p256; donjon key gen mail --type p256; donjon key pub web > pub").ok();
    store.caller("server", "sign:web");
    let [token, message, signature] =
        ["server.token", "message", "sig"].map(|it| store.machine.path(it));
    let host = store.machine.host_key();
    elsewhere
        .donjon(&["connect", "keys", &address, "--token", &token, "--trust-simulated", &host])
        .ok();

    elsewhere.donjon(&["key", "sign", "web", &message, "--out", &signature]).ok();
    store.sh("openssl dgst -sha256 -verify pub -signature sig message").ok();
    assert_eq!(elsewhere.donjon(&["key", "list", "--json"]).json().as_array().unwrap().len(), 1);
    elsewhere.donjon(&["key", "sign", "mail", &message]).fails(3, "no grant covers sign:mail");
    elsewhere.donjon(&["key", "delete", "web"]).fails(3, "no grant covers manage:web");
    store.sh("donjon revoke keys server").ok();
    assert_eq!(elsewhere.donjon(&["key", "sign", "web", &message]).status, 3);
}

#[test]
fn no_answer_and_no_file_of_the_host_holds_a_key() {
    let store = Store::start();
    store.sh("ssh-keygen -q -t rsa -b 2048 -N '' -f rsa; openssl rand -out seed 32").ok();
    let rsa = donjon_keyfiles::read_key(&store.read("rsa"), None).unwrap().material;
    let Material::Rsa { modulus, private_exponent, primes: [p, q], .. } = &rsa else {
        panic!("not RSA")
    };
    let seed = [&[1], &store.read("seed")[1..]].concat();
    let scalar = |key_type| Material::Scalar(key_type, seed[..].into());
    let keys =
        [("rsa", rsa.clone()), ("ec", scalar(KeyType::P256)), ("ed", scalar(KeyType::Ed25519))];

    let (mut session, mut sent, mut answered) = (store.owner(), Vec::new(), Vec::new());
    let mut ask = |request: KeyRequest| {
        sent.extend(encode(&request));
        match session.key(request) {
            Ok(answer) => answered.extend(encode(&answer)),
            Err(error) => answered.extend(error.to_string().bytes()),
        }
    };
    for (label, material) in keys {
        ask(KeyRequest::Import(label.into(), material.clone(), Vec::new()));
        ask(KeyRequest::Import(label.into(), material, Vec::new()));
        for scheme in
            [Scheme::RsaPkcs1, Hash::Sha256.pss(), Scheme::Ecdsa, Scheme::EcdsaDer, Scheme::Ed25519]
        {
            ask(KeyRequest::Sign { key: label.into(), scheme, input: vec![0; 32].into() });
        }
        for padding in [Padding::default(), Padding::Pkcs1] {
            ask(KeyRequest::Decrypt {
                key: label.into(),
                padding,
                ciphertext: vec![0; 256].into(),
            });
        }
        ask(KeyRequest::Describe(label.into()));
        ask(KeyRequest::List { id: None, after: None });
        ask(KeyRequest::Certify(label.into(), Vec::new()));
        ask(KeyRequest::Attest(label.into()));
        ask(KeyRequest::Delete(label.into()));
    }
    session.logs(LogView::Kept, |bytes| std::io::Write::write_all(&mut answered, bytes)).unwrap();
    answered.extend(encode(&session.audit().unwrap().0));
    store
        .sh("donjon stop keys; find home/enclaves -type f -size -1000k -exec cat {} + > kept")
        .ok();

    let holds = |bytes: &[u8], number: &[u8]| bytes.windows(16).any(|it| *it == number[8..24]);
    let kept = store.read("kept");
    assert!(holds(&answered, modulus) && kept.len() > 3000);
    for secret in [&private_exponent[..], p, q, &seed] {
        assert!(holds(&sent, secret) && !holds(&answered, secret) && !holds(&kept, secret));
    }
}
