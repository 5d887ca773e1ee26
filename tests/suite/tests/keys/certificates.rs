use donjon_protocol::fault::FaultKind;

use crate::store::{Store, kind};

/// A root, an intermediate, a stranger, and `issue REQUEST OUT`.
const AUTHORITY: &str = "
    for name in root stranger; do
        openssl req -x509 -newkey ed25519 -nodes -subj /CN=$name -keyout $name.key -out $name.crt
    done
    openssl req -x509 -newkey ed25519 -nodes -subj /CN=middle -CA root.crt -CAkey root.key -keyout middle.key -out middle.crt
    issue() { openssl x509 -req -in $1 -CA middle.crt -CAkey middle.key -copy_extensions copy -out $2; }";

#[test]
fn openssl_accepts_a_request_from_each_type_of_key() {
    let store = Store::start();
    for name in ["rsa2048", "p256", "p384", "ed25519"] {
        let text = store.sh(&format!(
            "donjon key gen {name} --type {name}
            donjon key csr {name} --dns Example.org '*.example.org' --dns example.org,192.0.2.1 > csr
            openssl req -in csr -noout -pubkey | cmp - <(donjon key pub {name})
            openssl req -in csr -noout -verify -text 2>&1"
        )).ok();
        let names = "DNS:example.org, DNS:*.example.org, IP Address:192.0.2.1";
        assert!(text.contains("verify OK") && text.contains(names), "{text}");
    }
    store.sh("donjon key csr p256 --dns https://example.org").fails(2, "no scheme");
    store.sh("donjon key csr absent --dns example.org").fails(1, "no key `absent`");
}

#[test]
fn a_chain_is_put_in_order_and_must_be_the_keys_own() {
    let store = Store::start();
    store.sh("donjon key gen web --type p256; donjon key cert web").fails(1, "has no certificate");
    let kept = store.sh(&format!(
        "{AUTHORITY}
        donjon key csr web --dns example.org --out csr; issue csr web.crt
        openssl x509 -in web.crt -outform DER | donjon key cert web -; donjon key cert web | cmp - web.crt
        cat root.crt stranger.crt web.crt middle.crt | sed 's/$/\\r/' > mixed.pem
        donjon key cert web mixed.pem
        openssl req -new -newkey ed25519 -nodes -subj /CN=old -keyout old.key -out csr; issue csr old.crt
        cat middle.crt old.key old.crt | donjon key import old -
        donjon key cert old | cmp - <(cat old.crt middle.crt)"
    ));
    assert!(kept.status == 0 && kept.stderr.contains("left out 1"), "{kept:#?}");

    store.sh("donjon key cert web old.crt").fails(1, "none of its certificates is for this key");
    store.sh("donjon key cert web old.key").fails(1, "no certificate");
    store.sh("head -c -100 mixed.pem | donjon key cert web -").fails(1, "cut short");
    let mut session = store.owner();
    let (own, other) =
        (session.key_info("web").unwrap().chain, session.key_info("old").unwrap().chain);
    assert_eq!(kind(session.certify_key("web", other)), FaultKind::Failed);
    assert_eq!(kind(session.certify_key("web", vec![own[0].clone(); 1000])), FaultKind::Limit);
    store.sh("donjon key cert web | cmp - <(cat web.crt middle.crt root.crt)").ok();
}
