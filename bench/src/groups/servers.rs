//! nginx and Apache with their key in the store, against the same with the key in a file.

use super::{Group, STEADY};
use crate::figure::{Target, Unit};
use crate::rig::Rig;
use crate::samples::{in_turns, seconds};
use crate::web::{self, Client, KeySource, Server};

/// At least this share of the handshakes that a key in a file gives.
const HANDSHAKES: f64 = 0.93;

pub const GROUP: Group = Group {
    name: "servers",
    title: "nginx and Apache",
    about: "The key is in the store, or in a file. The servers share the machine's cores with \
            the store and with eight clients.",
    measure,
};

fn measure(rig: &Rig) {
    rig.table("time for each request");
    rig.launch("start", &["keys", "--name", "keys"]);
    let keys = web::prepare(rig);
    for key in keys {
        rig.machine.donjon(&["key", "import", key, &format!("{key}.key")]).ok();
    }
    for name in ["nginx", "Apache"] {
        for key in keys {
            let [ours, peer] = [KeySource::Store, KeySource::File].map(|source| match name {
                "nginx" => Server::nginx(rig, Some((key, source))),
                _ => Server::apache(rig, Some((key, source)), ""),
            });
            let client = Client::new(rig, key, false);
            let compare = |what: String, amount, most, load: fn(&Client, u16, usize)| {
                let amount = rig.amount(amount) as usize;
                let each = |it: &Server| seconds(|| load(&client, it.port, amount)) / amount as f64;
                let samples = in_turns(rig.rounds(61), || each(&ours), || each(&peer));
                rig.record(&what, "key in a file", &samples, Unit::Seconds, Target::Ratio(most));
            };
            compare(format!("{name}, {key} handshake"), 160, 1.0 / HANDSHAKES, Client::visits);
            if key == keys[0] {
                compare(format!("{name}, kept alive"), 2000, STEADY, Client::requests);
            }
        }
    }
}
