//! OpenSSL's commands, through Debian's engine.

use donjon_tests::free_port;

use crate::store::{RSA_AND_ECDSA, Server, Store};

fn engine(label: &str, option: &str) -> String {
    format!("-engine pkcs11 -keyform engine {option} 'pkcs11:token=keys;object={label}'")
}

/// Signs `message`, and then serves with a certificate that the key has signed itself.
fn sign_and_serve(store: &Store, label: &str, port: u16) -> Server {
    store.certify(label);
    let key = engine(label, "-key");
    let server = format!("openssl s_server {key} -cert {label}.crt -accept 127.0.0.1:{port} -www");
    store.serve(&server, "ACCEPT")
}

#[test]
fn each_key_signs_and_serves_tls_even_beside_an_ed25519_key() {
    let keys = [("rsa", "rsa2048"), ("p256", "p256"), ("p384", "p384")];
    let store = Store::with(&[&[("edwards", "ed25519")], &keys[..]].concat());
    for (label, _) in keys {
        let port = free_port();
        let _server = sign_and_serve(&store, label, port);
        store.assert_signed(label, "-sha256", "message.sig");
        store.assert_serves_tls(label, port);
    }
}

#[test]
fn a_running_server_outlives_restarts_of_the_store() {
    let (store, port) = (Store::with(&[("p256", "p256")]), free_port());
    let _server = sign_and_serve(&store, "p256", port);
    store.assert_serves_tls("p256", port);
    store.donjon(&["stop", "keys"]).ok();
    store.sh(&format!("openssl s_client -connect 127.0.0.1:{port} -brief")).fails(1, "alert");
    store.start();
    store.assert_serves_tls("p256", port);
}

#[test]
fn every_hash_and_salt_length_verifies() {
    let store = Store::with(&RSA_AND_ECDSA);
    let pss = |salt| format!("-sha256 -sigopt rsa_padding_mode:pss -sigopt rsa_pss_saltlen:{salt}");
    let mut cases = ["0", "digest", "max"].map(|salt| ("rsa", pss(salt))).to_vec();
    cases.push(("rsa", pss("20") + " -sigopt rsa_mgf1_md:sha1"));
    for hash in ["-sha1", "-sha384", "-sha512"] {
        cases.extend(RSA_AND_ECDSA.map(|(label, _)| (label, hash.into())));
    }
    for (label, options) in cases {
        store
            .sh(&format!("openssl dgst {} {options} -out sig message", engine(label, "-sign")))
            .ok();
        store.assert_signed(label, &options, "sig");
    }
}

#[test]
fn pkeyutl_signs_and_decrypts_and_req_makes_a_request() {
    let store = Store::with(&RSA_AND_ECDSA);
    store.sh("openssl dgst -sha256 -binary -out digest message").ok();
    for (label, _) in RSA_AND_ECDSA {
        let key = engine(label, "-inkey");
        store
            .sh(&format!("openssl pkeyutl -sign {key} -pkeyopt digest:sha256 -in digest -out sig"))
            .ok();
        store.assert_signed(label, "-sha256", "sig");

        store.sh(&format!("openssl req -new {} -subj /CN=a -out csr", engine(label, "-key"))).ok();
        let checked = store.sh("openssl req -in csr -verify -noout -pubkey");
        assert!(checked.stderr.contains("verify OK"), "{checked:?}");
        assert_eq!(checked.ok(), store.donjon(&["key", "pub", label]).ok());
    }

    let round_trip = |options: &str| {
        store.sh(&format!(
            "openssl pkeyutl -encrypt -pubin -inkey rsa.pub {options} -in message -out sealed
             openssl pkeyutl -decrypt {} {options} -in sealed",
            engine("rsa", "-inkey")
        ))
    };
    let oaep = "-pkeyopt rsa_padding_mode:oaep";
    for options in [oaep, &format!("{oaep} -pkeyopt rsa_oaep_md:sha256")] {
        assert_eq!(round_trip(options).ok(), "Nothing leaves the keep.");
    }
    round_trip("-pkeyopt rsa_padding_mode:pkcs1").fails(1, "Public Key operation error");
}
