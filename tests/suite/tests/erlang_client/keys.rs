//! `donjon_key`, against `public_key` and `ssl`. The assertions are in `with_keys.erl`.

use donjon_test_needs::needs;

use crate::rig::{Rig, newest_erl, run};

#[needs(newest_otp)]
#[test]
fn public_key_accepts_what_the_enclave_makes() {
    for erl in ["erl".into(), newest_erl()] {
        let rig = Rig::new();
        rig.donjon(&["start", "keys", "--name", "keys"]);
        let permits = ["--allow", "generate:*", "--allow", "manage:*"];
        rig.donjon(&[&["grant", "keys", "admin", "--out", "admin.token"][..], &permits].concat());
        rig.evaluate(&erl, &[], "with_keys:operations()");
    }
}

#[needs(newest_otp)]
#[test]
fn an_ssl_server_signs_its_handshakes_in_the_enclave() {
    let erl = newest_erl();
    let rig = Rig::new();
    let openssl = |words: &str| run(rig.program("openssl").args(words.split(' ')));
    openssl(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes \
         -subj /CN=ca -keyout ca.key -out ca.pem",
    );
    rig.donjon(&["start", "keys", "--name", "keys"]);
    rig.donjon(&["key", "gen", "other", "--type", "p256"]);
    for label in ["rsa2048", "p256", "ed25519"] {
        let file = format!("{label}.pem");
        rig.donjon(&["key", "gen", label, "--type", label]);
        rig.donjon(&["key", "csr", label, "--dns", "a.test", "--out", "csr"]);
        openssl(&format!(
            "x509 -req -in csr -CA ca.pem -CAkey ca.key -copy_extensions copy -out {file}"
        ));
        rig.donjon(&["key", "cert", label, &file]);
    }
    rig.machine.file(
        "server.config",
        r#"[{server, [{web, [{certfile, "rsa2048.pem"},
                             {key, #{algorithm => rsa, sign_fun => fun donjon_key:ssl_sign/3}}]}]},
            {donjon, [{ssl_key, {keys, rsa2048}}]}]."#,
    );
    let served = "ok = application:load({application, server, []}), with_keys:served()";
    rig.evaluate(&erl, &["-config", "server"], served);
}
