//! Java's SunPKCS11.

use crate::store::{RSA_AND_ECDSA, Store, guide};

#[test]
fn java_finds_chains_signs_and_serves_tls() {
    let store = Store::with(&RSA_AND_ECDSA);
    store.certify("p256");
    store.sh(
        "donjon key cert p256 p256.crt
         donjon key csr rsa --dns localhost > rsa.csr
         openssl req -x509 -newkey ec -pkeyopt group:P-256 -nodes -keyout ca.key -subj /CN=ca -out ca.crt
         openssl x509 -req -in rsa.csr -CA ca.crt -CAkey ca.key -copy_extensions copy -out rsa.crt
         cat rsa.crt ca.crt > chain.pem
         donjon key cert rsa chain.pem",
    )
    .ok();
    store.file("donjon.cfg", guide("slotListIndex", "web"));
    let source = include_str!("Client.java");
    store.file("Client.java", source.replace("// From the guide.", &guide("KeyStore", "p256")));
    let report = store.sh("java -XX:TieredStopAtLevel=1 -Xshare:auto Client.java").ok();
    assert_eq!(
        report.lines().collect::<Vec<_>>(),
        [
            "aliases [p256, rsa], chains of 1 and 2",
            "SHA256withECDSA true true",
            "SHA384withRSA true true",
            "RSASSA-PSS true true",
            "TLSv1.2 EC",
            "TLSv1.2 RSA",
            "TLSv1.3 EC",
            "TLSv1.3 RSA",
        ]
    );
}
