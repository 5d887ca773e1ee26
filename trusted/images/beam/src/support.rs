//! The files that the image itself gives every node: its modules, and its resolver's settings.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use donjon_beam_launch::AGENT;
use donjon_core::{enclave, workspace};

use crate::libc;

pub const INETRC: &str = "/work/inetrc";

macro_rules! module {
    ($name:literal) => {
        (concat!($name, ".beam"), include_bytes!(concat!(env!("OUT_DIR"), "/", $name, ".beam")))
    };
}

const MODULES: [(&str, &[u8]); 8] = [
    module!("donjon_agent"),
    module!("donjon_cbor"),
    module!("donjon_code"),
    module!("donjon_cluster"),
    module!("donjon_dist"),
    module!("donjon_link"),
    module!("donjon_shell"),
    module!("donjon_enclave"),
];

pub fn lay_out() -> io::Result<()> {
    for (name, code) in MODULES {
        workspace::create(&Path::new(AGENT).join(name))?.write_all(code)?;
    }
    fs::write(INETRC, inetrc(enclave().resolver()))
}

/// The `native` method would start a program, and only TCP can be filtered by port.
fn inetrc(resolver: Option<u16>) -> String {
    let lookup = resolver.map_or("{lookup, [file]}.".into(), |port| {
        format!("{{lookup, [file, dns]}}. {{usevc, true}}. {{nameserver, {{127,0,0,1}}, {port}}}.")
    });
    // Without UDP, OTP cannot ask for the host's name. It takes these, and would search that domain.
    let names = format!(r#"["localhost", "{}", "nohost", "nohost.nodomain"]"#, libc::HOST_NAME);
    format!(
        r#"{{resolv_conf, ""}}. {{hosts_file, ""}}. clear_search. {{domain, ""}}. {lookup}
           {{host, {{127,0,0,1}}, {names}}}. {{host, {{0,0,0,0,0,0,0,1}}, {names}}}.
        "#
    )
}
