//! The resolver's settings, for a node that cannot start a program to look names up.

use std::{fs, io};

use donjon_core::enclave;

use crate::libc;

pub const INETRC: &str = "/work/inetrc";

pub fn lay_out() -> io::Result<()> {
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
