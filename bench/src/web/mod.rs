//! Web servers, their keys, and the load on them.

mod client;
mod configuration;
mod server;

pub use client::Client;
pub use configuration::KeySource;
pub use server::Server;

use crate::process::run;
use crate::rig::Rig;

/// Labels, and how `openssl req` makes each.
const KEYS: [(&str, &str); 2] =
    [("P-256", "-newkey ec -pkeyopt ec_paramgen_curve:P-256"), ("RSA-2048", "-newkey rsa:2048")];

/// Makes the page `small`, and `LABEL.key` and `LABEL.crt` for each key. Gives the labels.
pub fn prepare(rig: &Rig) -> [&'static str; 2] {
    rig.machine.file("small", [b'x'; 1024]);
    KEYS.map(|(key, making)| {
        let request = format!(
            "req -x509 -nodes -subj /CN=localhost -addext subjectAltName=DNS:localhost \
             -addext basicConstraints=CA:FALSE {making} -keyout {key}.key -out {key}.crt"
        );
        run(rig.program("openssl").args(request.split(' ')));
        key
    })
}
