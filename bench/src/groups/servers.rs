//! nginx and Apache with their key in the store, against the same with the key in a file.

use super::Group;
use crate::comparison::{OURS, Side, compare};
use crate::figure::{Target, Unit};
use crate::rig::Rig;
use crate::samples::seconds;
use crate::web::{self, Client, KeySource, Server};

/// At least this share of the handshakes that a key in a file gives.
const HANDSHAKES: f64 = 0.93;

pub const GROUP: Group = Group {
    name: "servers",
    title: "nginx and Apache",
    about: "The key is in the store, or in a file. The servers share the machine's cores with \
            the store and with eight clients. The store signs with AWS-LC, and a server with \
            OpenSSL. In a profile of nginx with P-256, the store has 6% of the time, and the \
            PKCS#11 library 3%.",
    measure,
};

fn measure(rig: &Rig) {
    rig.table("time for each full handshake, with one request");
    rig.launch("start", &["keys", "--name", "keys"]);
    let keys = web::prepare(rig);
    for key in keys {
        rig.machine.donjon(&["key", "import", key, &format!("{key}.key")]).ok();
    }
    for name in ["nginx", "Apache"] {
        for key in keys {
            let start = |slot| {
                let source = if slot == OURS { KeySource::Store } else { KeySource::File };
                (slot == OURS).then(|| rig.restart("keys", "keys"));
                match name {
                    "nginx" => Server::nginx(rig, Some((key, source))),
                    _ => Server::apache(rig, Some((key, source)), ""),
                }
            };
            let client = Client::new(rig, key, false);
            let side = Side::new(start, |server, visits: &usize| {
                seconds(|| client.visits(server.port, *visits)) / *visits as f64
            });
            let times = compare(rig.plan(9, 4), &[rig.amount(160) as usize], &side, &side);
            let (what, target) = (format!("{name}, {key}"), Target::Ratio(1.0 / HANDSHAKES));
            rig.record(&what, "key in a file", &times[0], Unit::Seconds, target);
        }
    }
}
