//! Erlang's `ssl`, with an engine key.

use donjon_test_needs::needs;
use donjon_tests::{free_port, newest_otp};

use crate::store::{RSA_AND_ECDSA, Store, guide};

#[needs(newest_otp)]
#[test]
fn ssl_serves_with_an_engine_key() {
    let otp = newest_otp();
    let store = Store::with(&RSA_AND_ECDSA);
    for (label, algorithm) in [("rsa", "rsa"), ("p256", "ecdsa")] {
        store.certify(label);
        let port = free_port();
        let listen = guide("ssl:listen", label).replace("ecdsa", algorithm);
        let listen = listen.replace("x86_64", std::env::consts::ARCH);
        store.file(
            "server.escript",
            include_str!("server.escript").replace(
                "{ok, Listener} = from_the_guide",
                &listen.replace("8443", &port.to_string()),
            ),
        );
        let _server = store.serve(&format!("{otp}/bin/escript server.escript"), "listening");
        store.assert_serves_tls(label, port);
    }
}
