//! The Erlang modules that Donjon gives every node.

use std::io::{self, Write};
use std::path::Path;

use donjon_beam_launch::AGENT;
use donjon_workload::workspace;

macro_rules! module {
    ($name:literal) => {
        (concat!($name, ".beam"), include_bytes!(concat!(env!("OUT_DIR"), "/", $name, ".beam")))
    };
}

const MODULES: [(&str, &[u8]); 10] = [
    module!("donjon_agent"),
    module!("donjon_cbor"),
    module!("donjon_code"),
    module!("donjon_cluster"),
    module!("donjon_dist"),
    module!("donjon_health"),
    module!("donjon_link"),
    module!("donjon_loopback"),
    module!("donjon_shell"),
    module!("donjon_enclave"),
];

pub fn lay_out() -> io::Result<()> {
    for (name, code) in MODULES {
        workspace::create(&Path::new(AGENT).join(name))?.write_all(code)?;
    }
    Ok(())
}
